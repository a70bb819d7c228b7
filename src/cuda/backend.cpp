// CUDA's kernels, and how its compiler is given one.
#include "cuda/backend.h"

#include <array>
#include <limits>

#include "base/check.h"
#include "encode/method.h"

namespace packmul::detail::cuda {
namespace {

using gpu::Kernel;
using gpu::Kind;
using gpu::SourceWriter;
using gpu::Variant;

void write_square(SourceWriter& out, const Variant& /*variant*/) {
  out.include("cuda/kernel/square.h");
}

// sums += weights x slab, for a warpgroup's 64 outputs and all of a block's rows.
void write_start_product(SourceWriter& out, const Variant& variant) {
  const int count = variant.rows / 2;
  const char* type = variant.dtype == DType::kFloat16 ? ".f16" : ".bf16";
  std::string places;
  std::string sums;
  for (int i = 0; i < count; ++i) {
    places += concat(i > 0 ? ", %" : "%", i);
    sums += concat(i > 0 ? ", " : "", "\"+f\"(sums[", i / 4, "].at[", i % 4, "])");
  }
  out.line("INLINE void start_product(Fragment* sums, const Words& weights, uint64_t slab) {");
  out.line("  asm volatile(\"wgmma.mma_async.sync.aligned.m64n", variant.rows, "k16.f32", type,
           type, " {", places, "}, {%", count, ", %", count + 1, ", %", count + 2, ", %", count + 3,
           "}, %", count + 4, ", 1, 1, 1, ", int{variant.staging.left_across}, ";\"");
  out.line("    : ", sums);
  out.line(
      R"(    : "r"(weights.at[0]), "r"(weights.at[1]), "r"(weights.at[2]), "r"(weights.at[3]),)");
  out.line(R"(      "l"(slab) : "memory");)", "\n}");
}

void write_staging(SourceWriter& out, const Variant& variant) {
  const gpu::Staging& staging = variant.staging;
  out.constant("kSharedBytes", staging.shared_bytes);
  out.constant("kLeftAcross", staging.left_across);
  out.constant("kAcross", staging.right_across);
  out.include(variant.format != nullptr ? "cuda/kernel/packed_factor.h"
                                        : "cuda/kernel/plain_factor.h");
  if (staging.warpgroups) write_start_product(out, variant);
  out.include(staging.warpgroups ? "cuda/kernel/warpgroups.h" : "cuda/kernel/warps.h");
}

// What cuda/kernel/encoding.h needs.
void write_encoding(SourceWriter& out, const Variant& variant) {
  const Format& format = format_of(variant);
  out.constant("Element", "kElement", format.element);
  out.constant("kExponentBits", format.exponent_bits);
  out.constant("kLargest", bits_of(format.largest));
  out.constant("kWeightRole", Role::kWeight);
  out.constant("kActivationRole", Role::kActivation);
  out.constant("ScaleType", "kDeclaredScaleType", format.scales.type);
  const Codebook* book = format.element == Element::kListed ? &codebook_of(format) : nullptr;
  const int size = book != nullptr ? book->size : 1;
  out.table("kCodesInOrder", size,
            [&](int i) { return book != nullptr ? int{book->codes[i]} : 0; });
  out.table("kMidpoints", size,
            [&](int i) { return book != nullptr ? bits_of(book->midpoints[i]) : 0; });
}

void write_encoder(SourceWriter& out, const Variant& variant) {
  write_encoding(out, variant);
  out.include("cuda/kernel/groups.h");
  out.include(concat("encode/", variant.encoder_file, ".cpp"));
  out.line(
      "INLINE Scaling encode_group(const Encoding& how, const Group& group, uint8_t* codes) {");
  out.line("  return ", variant.encoder, "(how, group, codes);\n}");
}

constexpr bool kStartsEarly = true;  // see cuda/kernel/early_start.h

constexpr std::array kKernels{
    Kernel{Kind::kRows, "gpu/kernel/rows.h", 128, "rrwrr"},
    Kernel{Kind::kTiles, "gpu/kernel/tiles.h", 128, "rrwrrrr", write_square},
    Kernel{Kind::kBands, "gpu/kernel/bands.h", 128, "rww"},
    Kernel{Kind::kDecode, "gpu/kernel/decode.h", 128, "rw"},
    Kernel{Kind::kEmbedding, "gpu/kernel/embedding.h", 128, "rrww"},
    Kernel{Kind::kFragments, "cuda/kernel/fragments.h", 256, "rrwrr", nullptr, kStartsEarly},
    Kernel{Kind::kStages, "cuda/kernel/stages.h", 128, "rrwrr", write_staging, kStartsEarly},
    Kernel{Kind::kFinish, "cuda/kernel/finish.h", 128, "rwr", nullptr, kStartsEarly},
    Kernel{Kind::kReorder, "cuda/kernel/reorder.h", 256, "rrw"},
    Kernel{Kind::kEncode, "cuda/kernel/encode.h", 128, "rwwrw", write_encoder},
    Kernel{Kind::kBrevitasGradient, "cuda/kernel/brevitas_gradient.h", 64, "rrww", write_encoder},
    Kernel{Kind::kPack, "cuda/kernel/pack.h", 128, "rw"},
    Kernel{Kind::kPeak, "cuda/kernel/peak.h", 256, "rw"},
    Kernel{Kind::kMean, "cuda/kernel/mean.h", 32, "rww", write_encoding},
};

void write_entry(SourceWriter& out, const Variant& variant, const Kernel& kernel) {
  // Up to 16 rows wait on memory, so their registers must leave room for a second block.
  const int blocks = variant.kind == Kind::kFragments && variant.rows <= 16
                         ? 2
                         : std::max(variant.staging.together, 1);
  out.line("extern \"C\" __global__ void __launch_bounds__(packmul::kThreads, ", blocks, ") ",
           variant.name(), "(");
  out.line("    const __grid_constant__ packmul::Arguments arguments,");
  // What is restricted is taken to be constant, and could be read before a wait for earlier work.
  const char* pointer = kernel.starts_early ? "uint8_t* buffer" : "uint8_t* __restrict__ buffer";
  std::string passed;
  for (size_t i = 1; i <= kernel.buffers.size(); ++i) {
    out.line(kernel.buffers[i - 1] == 'r' ? "    const " : "    ", pointer, i,
             i < kernel.buffers.size() ? "," : ") {");
    passed += concat(", buffer", i);
  }
  if (variant.staging.shared_bytes > 0) {
    out.line("  extern __shared__ __align__(1024) uint8_t given[];");
    out.line("  auto& shared = *reinterpret_cast<packmul::Shared*>(given);");
  } else {
    out.line("  __shared__ packmul::Shared shared;");
  }
  out.line("  __builtin_assume(int(threadIdx.x) >= 0 && threadIdx.x < packmul::kThreads);");
  out.line("  const packmul::Thread self = {blockIdx.x, int(threadIdx.x), int(threadIdx.x / 32)};");
  out.line("  packmul::run(self, shared, arguments", passed, ");\n}");
}

}  // namespace

const gpu::Backend& backend() {
  static constexpr gpu::Backend kCuda{
      .name = "cuda",
      .kernels = kKernels,
      .multiplies_narrow_types = true,
      .may_have_dense_product = true,
      .rounds_like_cpu = true,
      .most_blocks = [](int /*threads*/) -> int64_t { return std::numeric_limits<int32_t>::max(); },
      .write_prelude = [](SourceWriter& out) { out.include("cuda/kernel/layer.h"); },
      .write_entry = write_entry};
  return kCuda;
}

}  // namespace packmul::detail::cuda
