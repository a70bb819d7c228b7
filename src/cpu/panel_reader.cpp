#include "cpu/panel_reader.h"

#include <algorithm>
#include <iterator>

namespace packmul::detail::cpu {
namespace {

// For decoding bare elements.
constexpr auto kUnitScales = [] {
  std::array<SpanScales, kFloatChunk / 64> scales{};
  for (SpanScales& span : scales) span.scale.lanes.fill(1);
  return scales;
}();

bool is_mirrored(const float* entries) {
  return std::equal(entries, entries + 127, std::reverse_iterator(entries + 255),
                    [](float low, float high) { return bits_of(-low) == bits_of(high); });
}

}  // namespace

PanelReader::PanelReader(const Packed& packed, const KernelPlan& plan, Reading reading)
    : packed_(packed),
      geometry_(packed.geometry()),
      plan_(plan),
      reading_(reading),
      tables_(plan.decoding->tables),
      scalings_(packed) {
  const bool fast = plan.precision == Precision::kFast && !plan.rounds_weights();
  const Decoding::Line line = fast ? plan.decoding->levels : plan.decoding->elements;
  tables_.entries = packed.table();
  tables_.mirrored = plan.decoding->decoder == Decoder::kLargeTable && is_mirrored(tables_.entries);
  coding_.unit = line.unit;
  coding_.shift = static_cast<float>((fast ? plan.fast->level_bias : 0) - line.zero);

  const ScaleDecoder& decoder = scalings_.decoder();
  const Scales& declared = decoder.declared;
  Offset offset = declared.offset == Offset::kNone ? Offset::kNone : Offset::kFloat;
  if (reading == Reading::kIntegers) {
    offset = Offset::kNone;
  } else if (plan.vector_scales) {  // otherwise the kernel is given floats, one for each span
    offset = declared.offset;
    coding_.type = declared.type;
    coding_.super_type = declared.super_type;
    coding_.bits = declared.bits;
    coding_.offset_bits = declared.offset_bits;
    coding_.super_shift = geometry_.super_shift;
    coding_.spans_per_group = whole_spans(geometry_.spec.group_size, plan.span);
    coding_.table = decoder.table;
    coding_.added = decoder.constants.nested_offset;
    if (declared.super_group == kWholeTensor) coding_.unit *= decoder.constants.tensor_scale;
  }
  expand_scales_ = plan.kernels->scale_expander(coding_, offset);
}

Weights PanelReader::read(Panel panel, int64_t column, int64_t most, Scratch& scratch) const {
  const int64_t depth = std::min(most, geometry_.blocks * kBlock - column);
  const int64_t spans = whole_spans(depth, plan_.span) + (plan_.ragged ? 1 : 0);
  const ScaleSource source = scales_of(panel, column, spans, scratch);
  expand_scales_(source, spans, scratch.scales.data());
  return {read_codes(panel, column, depth, scratch), scratch.scales.data(), &tables_, plan_.span,
          depth};
}

Weights PanelReader::decode(Panel panel, int64_t column, int64_t most, Scratch& scratch,
                            Scratch::Tile& to) const {
  Weights weights = read(panel, column, most, scratch);
  auto* tile = reinterpret_cast<std::byte*>(to.data());
  if (plan_.ragged) {
    plan_.exact->expand({weights.lines, kUnitScales.data(), &tables_, 64, weights.depth}, tile);
    plan_.kernels->scale_across(weights, scratch.boundaries.data(), to.data());
  } else {
    plan_.exact->expand(weights, tile);
  }
  weights.lines = tile;
  return weights;
}

FloatLine PanelReader::first_scales(Panel panel) const {
  FloatLine scales{};
  for (int lane = 0; lane < panel.width; ++lane) {
    scales.lanes[lane] = scalings_(panel, lane, geometry_.run(panel, lane, 0)).scale;
  }
  return scales;
}

ScaleSource PanelReader::scales_of(Panel panel, int64_t column, int64_t spans,
                                   Scratch& scratch) const {
  if (reading_ == Reading::kIntegers) {
    return {&coding_, reinterpret_cast<const std::byte*>(&kUnitScales.front().scale)};
  }
  return plan_.vector_scales ? stored_scales(panel, column)
                             : sample_scales(panel, column, spans, scratch);
}

const std::byte* PanelReader::read_codes(Panel panel, int64_t column, int64_t depth,
                                         Scratch& scratch) const {
  const std::byte* codes = packed_.at(geometry_.block_offset(panel, column / kBlock));
  if (panel.width == kLanes) return codes;
  // The other lanes keep whatever they held. Any code decodes, and their results are dropped. But
  // where weights are rounded, all lanes have a say in the second pass.
  if (plan_.rounds_weights()) scratch.widened_codes.fill({});
  const int64_t bytes = panel.width * kQuad;
  for (int64_t line = 0; line < depth / kBlock * packed_.format().bits; ++line) {
    copy_bytes(&scratch.widened_codes[line * kLineBytes], codes + line * bytes, bytes);
  }
  return scratch.widened_codes.data();
}

ScaleSource PanelReader::stored_scales(Panel panel, int64_t column) const {
  const int64_t size = geometry_.spec.group_size;
  const int64_t group = geometry_.groups_per_row > 1 && column > 0 ? column / size : 0;
  const auto find = [&](Field field) { return packed_.at(geometry_[field].panel_at(panel)); };
  return {.coding = &coding_,
          .scales = find(Field::kScales),
          .offsets = find(Field::kOffsets),
          .super_scales = find(Field::kSuperScales),
          .super_offsets = find(Field::kSuperOffsets),
          .width = panel.width,
          .groups = geometry_.groups_per_row,
          .groups_before = panel.first_row * geometry_.groups_per_row,
          .first_group = group,
          .spans_in_first = whole_spans((group + 1) * size - column, plan_.span)};
}

// Walks each row's groups, and notes the scale in force at the start of each span.
ScaleSource PanelReader::sample_scales(Panel panel, int64_t column, int64_t spans,
                                       Scratch& scratch) const {
  // Copies, which the stores below can't alias.
  const ResidentScalings scalings = scalings_;
  const int64_t size = geometry_.spec.group_size;
  const int64_t columns = geometry_.columns;
  const int64_t inner = geometry_.inner;
  const int span_length = plan_.span;
  const bool ragged = plan_.ragged;

  for (int lane = 0; lane < panel.width; ++lane) {
    Run run = geometry_.run(panel, lane, column);
    Scaling scaling = scalings(panel, lane, run);
    for (int64_t span = 0, start = column; span < spans; ++span, start += span_length) {
      if (start >= run.end && run.end < columns) {
        run = {run.end + size, run.group + inner, run.in_row + 1};
        scaling = scalings(panel, lane, run);
      }
      scratch.sampled_scales[span].lanes[lane] = scaling.scale;
      scratch.sampled_offsets[span].lanes[lane] = scaling.offset;
      if (ragged) {
        scratch.boundaries[span].lanes[lane] =
            static_cast<int32_t>(std::clamp<int64_t>(run.end - start, 0, span_length));
      }
    }
  }
  return {.coding = &coding_,
          .scales = reinterpret_cast<const std::byte*>(scratch.sampled_scales.data()),
          .offsets = reinterpret_cast<const std::byte*>(scratch.sampled_offsets.data()),
          .groups = spans};
}

}  // namespace packmul::detail::cpu
