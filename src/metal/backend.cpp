// Metal's kernels, and how its compiler is given one.
#include "metal/backend.h"

#include <array>
#include <limits>

#include "base/check.h"

namespace packmul::detail::metal {
namespace {

using gpu::Kernel;
using gpu::Kind;
using gpu::SourceWriter;
using gpu::Variant;

void write_square(SourceWriter& out, const Variant& /*variant*/) {
  out.include("metal/kernel/square.h");
}

constexpr std::array kKernels{
    Kernel{Kind::kRows, "gpu/kernel/rows.h", 128, "rrwrr"},
    Kernel{Kind::kTiles, "gpu/kernel/tiles.h", 128, "rrwrrrr", write_square},
    Kernel{Kind::kBands, "gpu/kernel/bands.h", 128, "rww"},
    Kernel{Kind::kDecode, "gpu/kernel/decode.h", 128, "rw"},
    Kernel{Kind::kEmbedding, "gpu/kernel/embedding.h", 128, "rrww"},
};

void write_prelude(SourceWriter& out) {
  out.line("#include <metal_stdlib>\n#include <metal_simdgroup_matrix>");
  out.include("metal/kernel/layer.h");
}

void write_entry(SourceWriter& out, const Variant& variant, const Kernel& kernel) {
  out.line("kernel void ", variant.name(), "(");
  out.line("    const constant packmul::Arguments& arguments [[buffer(0)]],");
  std::string passed;
  for (size_t i = 1; i <= kernel.buffers.size(); ++i) {
    out.line(kernel.buffers[i - 1] == 'r' ? "    const " : "    ", "device uint8_t* buffer", i,
             " [[buffer(", i, ")]],");
    passed += concat(", buffer", i);
  }
  out.line("    uint block [[threadgroup_position_in_grid]],");
  out.line("    uint index [[thread_index_in_threadgroup]],");
  out.line("    uint warp [[simdgroup_index_in_threadgroup]]) {");
  out.line("  threadgroup packmul::Shared shared;");
  out.line("  const packmul::Thread self = {int64_t(block), int(index), int(warp)};");
  out.line("  packmul::run(self, shared, arguments", passed, ");\n}");
}

// A launch counts threads, in 32 bits.
int64_t most_blocks(int threads) { return std::numeric_limits<uint32_t>::max() / threads; }

}  // namespace

const gpu::Backend& backend() {
  static constexpr gpu::Backend kMetal{.name = "metal",
                                       .kernels = kKernels,
                                       .multiplies_narrow_types = false,
                                       .may_have_dense_product = false,
                                       .rounds_like_cpu = false,
                                       .most_blocks = most_blocks,
                                       .write_prelude = write_prelude,
                                       .write_entry = write_entry};
  return kMetal;
}

}  // namespace packmul::detail::metal
