#include "format/parts.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/threads.h"

namespace packmul::detail {

namespace {

Array allocate_field(const Spec& spec, Field field) {
  const Numbers numbers = spec.numbers(field);
  return {numbers.dtype, numbers.shape};
}

}  // namespace

Parts::Parts(const Spec& spec_in) : Parts(spec_in, Array(DType::kUInt8, spec_in.shape)) {}

Parts::Parts(Spec spec_in, Array codes_in)
    : spec(std::move(spec_in)),
      codes(std::move(codes_in)),
      scales(allocate_field(spec, Field::kScales)),
      offsets(allocate_field(spec, Field::kOffsets)),
      super_scales(allocate_field(spec, Field::kSuperScales)),
      super_offsets(allocate_field(spec, Field::kSuperOffsets)),
      places(DType::kInt32, spec.places_shape()),
      table(spec.format->table),
      nested_table(dynamic_table()) {}

const Array& Parts::operator[](Field field) const {
  return *std::array{&scales, &offsets, &super_scales, &super_offsets}[static_cast<size_t>(field)];
}

Array signed_codes(const Parts& parts) {
  Array extended(DType::kInt8, parts.spec.shape);
  const int sign = 1 << (parts.spec.format->bits - 1);
  const uint8_t* codes = parts.codes.data<uint8_t>();
  std::transform(codes, codes + extended.size(), extended.data<int8_t>(),
                 [=](uint8_t code) { return static_cast<int8_t>((code ^ sign) - sign); });
  return extended;
}

Array codes_in_order(const Parts& parts) {
  if (!parts.spec.is_ordered()) return parts.codes;
  const Array codes(DType::kUInt8, parts.spec.shape);
  const int64_t columns = parts.spec.shape.back();
  parallel_ranges(columns > 0 ? codes.size() / columns : 0, columns, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const int32_t* places =
          parts.places.data<int32_t>() + row / parts.spec.section_rows * columns;
      const uint8_t* held = parts.codes.data<uint8_t>() + row * columns;
      std::transform(places, places + columns, codes.data<uint8_t>() + row * columns,
                     [=](int32_t place) { return held[place]; });
    }
  });
  return codes;
}

void check_places(std::string_view op, const Parts& parts) {
  const int64_t columns = parts.spec.shape.back();
  for (int64_t first = 0; first < parts.places.size(); first += columns) {
    std::vector<bool> taken(columns);
    for (const int32_t place : std::span(parts.places.data<int32_t>() + first, columns)) {
      if (place < 0 || place >= columns || taken[place]) {
        fail(op, "an order must hold each of ", columns, " columns once, but has a stray ", place);
      }
      taken[place] = true;
    }
  }
}

const Table& dynamic_table() {
  static const Table& table = find_format("dynamic8").table;
  return table;
}

Scalings::Scalings(const Parts& parts)
    : decoder{parts.spec.scales, parts.constants, parts.nested_table.data()},
      parts_(parts),
      grouping_(parts.spec),
      scale_bytes_(size_of(parts.scales.dtype())),
      offset_bytes_(size_of(parts.offsets.dtype())) {}

int64_t Scalings::super_group_of(int64_t group) const {
  const int64_t size = decoder.declared.super_group;
  if (parts_.spec.is_nested()) return group / size;
  const int64_t line = group / grouping_.inner;
  const int64_t per_line = ceil_div(grouping_.per_line, size);
  return (line / grouping_.per_line * per_line + line % grouping_.per_line / size) *
             grouping_.inner +
         group % grouping_.inner;
}

void Scalings::read_super_group(int64_t group, StoredScaling& stored) const {
  const int64_t index = super_group_of(group);
  const int64_t bytes = size_of(parts_.super_scales.dtype());
  stored.super_scale = load_bits(parts_.super_scales.data(), bytes, index);
  if (decoder.declared.offset == Offset::kCoded) {
    stored.super_offset = load_bits(parts_.super_offsets.data(), bytes, index);
  }
}

Array decode_all(const Parts& parts, float Scaling::* which) {
  const Scalings scalings(parts);
  Array numbers(DType::kFloat32, parts.spec.scale_shape());
  for (int64_t i = 0, count = numbers.size(); i < count; ++i) {
    numbers.data<float>()[i] = scalings[i].*which;
  }
  return numbers;
}

}  // namespace packmul::detail
