#include "cpu/panel_reader.h"

#include <algorithm>

namespace packmul::detail::cpu {
namespace {

// For decoding bare elements.
constexpr auto kUnitScales = [] {
  std::array<SpanScales, kFloatChunk / 64> scales{};
  for (SpanScales& span : scales) span.scale.lanes.fill(1);
  return scales;
}();

}  // namespace

PanelReader::PanelReader(const Packed& packed, const KernelPlan& plan, Scales scales)
    : packed_(packed),
      geometry_(packed.geometry()),
      plan_(plan),
      scales_(scales),
      tables_(plan.decoding->tables),
      decode_scale_(packed.scale_decoder()),
      scale_size_(size_of(packed.spec().scale_dtype)) {
  const bool fast = plan.precision == Precision::kFast;
  const Decoding::Line line = fast ? plan.decoding->levels : plan.decoding->elements;
  tables_.entries = packed.table();
  unit_ = line.unit;
  shift_ = static_cast<float>((fast ? plan.fast->level_bias : 0) - line.zero);
}

Weights PanelReader::read(Panel panel, int64_t column, int64_t most, Scratch& scratch) const {
  const int64_t depth = std::min(most, geometry_.blocks * kBlock - column);
  const int64_t spans = whole_spans(depth, plan_.span) + (plan_.ragged ? 1 : 0);
  const ScaleSource source = scales_of(panel, column, spans, scratch);
  plan_.kernels->expand_scales(source, spans, scratch.scales.data());
  return {read_codes(panel, column, depth, scratch), scratch.scales.data(), &tables_, plan_.span,
          depth};
}

Weights PanelReader::decode(Panel panel, int64_t column, int64_t most, Scratch& scratch) const {
  Weights weights = read(panel, column, most, scratch);
  auto* tile = reinterpret_cast<std::byte*>(scratch.tile.data());
  if (plan_.ragged) {
    plan_.exact->expand({weights.lines, kUnitScales.data(), &tables_, 64, weights.depth}, tile);
    plan_.kernels->scale_across(weights, scratch.boundaries.data(), scratch.tile.data());
  } else {
    plan_.exact->expand(weights, tile);
  }
  weights.lines = tile;
  return weights;
}

FloatLine PanelReader::first_scales(Panel panel) const {
  FloatLine scales{};
  for (int lane = 0; lane < panel.width; ++lane) {
    const int64_t position = geometry_.run(panel, lane, 0).position;
    scales.lanes[lane] = decode_scale_(packed_.at(geometry_.scales_at), position, position);
  }
  return scales;
}

ScaleSource PanelReader::scales_of(Panel panel, int64_t column, int64_t spans,
                                   Scratch& scratch) const {
  if (scales_ == Scales::kLeftOut) {
    return {.type = ScaleType::kFloat32,
            .scales = reinterpret_cast<const std::byte*>(&kUnitScales.front().scale),
            .offsets = nullptr,
            .width = kLanes,
            .groups = 1,
            .spans_per_group = spans,
            .spans_in_first = spans,
            .unit = unit_,
            .shift = shift_};
  }
  return geometry_.interleaved_scales && !plan_.ragged
             ? stored_scales(panel, column)
             : sample_scales(panel, column, spans, scratch);
}

const std::byte* PanelReader::read_codes(Panel panel, int64_t column, int64_t depth,
                                         Scratch& scratch) const {
  const std::byte* codes = packed_.at(geometry_.block_offset(panel, column / kBlock));
  if (panel.width == kLanes) return codes;
  // The other lanes keep whatever they held. Any code decodes, and their results are dropped.
  const int64_t bytes = panel.width * kQuad;
  for (int64_t line = 0; line < depth / kBlock * packed_.format().bits; ++line) {
    copy_bytes(&scratch.widened_codes[line * kLineBytes], codes + line * bytes, bytes);
  }
  return scratch.widened_codes.data();
}

ScaleSource PanelReader::stored_scales(Panel panel, int64_t column) const {
  const int64_t size = geometry_.spec.group_size;
  const int64_t group = geometry_.groups_per_row > 1 && column > 0 ? column / size : 0;
  const int64_t at =
      (panel.first_row * geometry_.groups_per_row + group * panel.width) * scale_size_;
  const bool has_tensor_scale = decode_scale_.type == ScaleType::kE4M3;
  return {
      .type = decode_scale_.type,
      .scales = packed_.at(geometry_.scales_at + at),
      .offsets = packed_.format().has_offset() ? packed_.at(geometry_.offsets_at + at) : nullptr,
      .width = panel.width,
      .groups = geometry_.groups_per_row - group,
      .spans_per_group = whole_spans(size, plan_.span),
      .spans_in_first = whole_spans((group + 1) * size - column, plan_.span),
      .unit = has_tensor_scale ? unit_ * decode_scale_.constants.tensor_scale : unit_,
      .shift = shift_};
}

// Walks each row's groups, and notes the scale in force at the start of each span.
ScaleSource PanelReader::sample_scales(Panel panel, int64_t column, int64_t spans,
                                       Scratch& scratch) const {
  const bool has_offset = packed_.format().has_offset();
  const std::byte* scales = packed_.at(geometry_.scales_at);
  const std::byte* offsets = packed_.at(geometry_.offsets_at);
  const ScaleDecoder decode = decode_scale_;
  const int64_t size = geometry_.spec.group_size;
  const int64_t columns = geometry_.columns;
  const int64_t step = geometry_.interleaved_scales ? panel.width : geometry_.inner;
  const int span_length = plan_.span;
  const bool ragged = plan_.ragged;

  for (int lane = 0; lane < panel.width; ++lane) {
    Run run = geometry_.run(panel, lane, column);
    // Nested scales are in the tensor's order, so their position is their group.
    int64_t second_level_end = 0;
    float second_level = 0;
    const auto read_scale = [&] {
      if (decode.type != ScaleType::kNested) return decode(scales, run.position, 0);
      if (run.position >= second_level_end) {
        const int64_t index = run.position / decode.nested_group_size;
        second_level = load<float>(decode.nested_scales, index);
        second_level_end = (index + 1) * decode.nested_group_size;
      }
      return decode.nested(load<uint8_t>(scales, run.position), second_level);
    };
    float scale = read_scale();
    for (int64_t span = 0, start = column; span < spans; ++span, start += span_length) {
      if (start >= run.end && run.end < columns) {
        run.end += size;
        run.position += step;
        scale = read_scale();
      }
      scratch.sampled_scales[span].lanes[lane] = scale;
      if (has_offset) scratch.sampled_offsets[span].lanes[lane] = decode(offsets, run.position, 0);
      if (ragged) {
        scratch.boundaries[span].lanes[lane] =
            static_cast<int32_t>(std::clamp<int64_t>(run.end - start, 0, span_length));
      }
    }
  }
  return {.type = ScaleType::kFloat32,
          .scales = reinterpret_cast<const std::byte*>(scratch.sampled_scales.data()),
          .offsets = has_offset ? reinterpret_cast<const std::byte*>(scratch.sampled_offsets.data())
                                : nullptr,
          .width = kLanes,
          .groups = spans,
          .spans_per_group = 1,
          .spans_in_first = 1,
          .unit = unit_,
          .shift = shift_};
}

}  // namespace packmul::detail::cpu
