#include "cpu/int8_operand.h"

#include <algorithm>

#include "encode/elements.h"
#include "tensor/packed.h"

namespace packmul::detail::cpu {
namespace {

// Few enough that their floats are still in cache for the second reading.
constexpr int64_t kPanels = 4;

void round_panels(const Kernels& kernels, const DenseOperand& operand, int64_t from,
                  const Geometry& geometry, int64_t to, int64_t first_panel, std::byte* bytes) {
  Scratch& scratch = thread_scratch();
  const int64_t first_output = first_panel * kLanes;
  const int64_t width = std::min(kPanels * kLanes, geometry.rows - first_output);
  const auto for_each_tile = [&](const auto& visit) {
    for (int64_t input = 0; input < geometry.columns; input += kFloatChunk) {
      const int64_t depth = std::min<int64_t>(kFloatChunk, geometry.columns - input);
      const int64_t padded = round_up(depth, kBlock);
      read_tiles(kernels, operand, {from, first_output, width, input, depth}, scratch);
      for (int64_t tile = 0; tile * kLanes < width; ++tile) {
        FloatLine* floats = scratch.float_tiles[tile].data();
        std::fill(floats + depth, floats + padded, FloatLine{});
        visit(tile, input, floats, padded);
      }
    }
  };

  std::array<FloatLine, kPanels> peaks{};
  for_each_tile([&](int64_t tile, int64_t, const FloatLine* floats, int64_t depth) {
    kernels.raise_peaks(floats, depth, peaks.at(tile));
  });
  std::array<FloatLine, kPanels> inverses{};
  for (int64_t output = 0; output < width; ++output) {
    const float peak = peaks.at(output / kLanes).lanes.at(output % kLanes);
    const float scale = std::isfinite(peak) ? aqt_scale(*geometry.spec.format, peak) : kNaN;
    inverses.at(output / kLanes).lanes.at(output % kLanes) = 1 / scale;
    const Panel panel = geometry.panel(to, first_panel + output / kLanes);
    store(bytes + geometry[Field::kScales].panel_at(panel), output % kLanes, scale);
  }
  for_each_tile([&](int64_t tile, int64_t input, const FloatLine* floats, int64_t depth) {
    const Panel panel = geometry.panel(to, first_panel + tile);
    std::byte* codes = bytes + geometry.block_offset(panel, input / kBlock);
    std::byte* lines = panel.width == kLanes ? codes : scratch.widened_codes.data();
    kernels.round_to_bytes(floats, depth, inverses.at(tile), lines);
    for (int64_t line = 0; lines != codes && line < depth / kQuad; ++line) {
      copy_bytes(codes + line * panel.width * kQuad, lines + line * kLineBytes,
                 panel.width * kQuad);
    }
  });
}

}  // namespace

QuantizedTensor round_to_int8(const Kernels& kernels, const DenseOperand& operand,
                              std::span<const int64_t> matrices, const Spec& spec) {
  auto geometry = std::make_shared<const Geometry>(spec);
  const std::shared_ptr<std::byte> bytes = allocate_packed(*geometry);
  store(bytes.get(), 0, Constants{});
  const int64_t each = ceil_div(geometry->panels_per_matrix(), kPanels);
  parallel_for(std::ssize(matrices) * each, [&](int64_t task) {
    round_panels(kernels, operand, matrices[task / each], *geometry, task / each,
                 task % each * kPanels, bytes.get());
  });
  return QuantizedTensor(std::make_shared<const Packed>(std::move(geometry), bytes));
}

}  // namespace packmul::detail::cpu
