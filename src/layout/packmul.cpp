// Our own layout, which holds any tensor and describes itself. docs/checkpoints.md specifies it.
#include "layout/packmul.h"

#include <array>

#include "layout/bitstream.h"
#include "layout/exchange.h"
#include "layout/json.h"
#include "layout/spec_record.h"

namespace packmul::detail {
namespace {

// In the order of `Field`.
std::string tensor_name(const Spec& spec, Field field) {
  constexpr std::array kNames{"scales", "offsets", "super_scales", "super_offsets"};
  const bool nested = spec.is_nested() && field == Field::kSuperScales;
  return concat("weight.", nested ? "nested_scales" : kNames.at(static_cast<size_t>(field)));
}

Tensors all_but_codes(const Parts& parts) {
  const Spec& spec = parts.spec;
  Tensors tensors{{"weight.spec", spec_record(spec).finish()}};
  for (const Field field : kFields) {
    const int bits = stored_bits(spec.scales, field);
    if (bits == 0) continue;
    tensors[tensor_name(spec, field)] =
        bits < 8 ? pack_bits(parts[field], bits, DType::kUInt8) : parts[field];
  }
  if (spec.has_tensor_scale()) {
    tensors["weight.tensor_scale"] = scalar_tensor(parts.constants.tensor_scale, {1});
    tensors["weight.tensor_range"] = scalar_tensor(parts.constants.tensor_range, {1});
  }
  if (spec.is_nested()) {
    tensors["weight.nested_offset"] = scalar_tensor(parts.constants.nested_offset, {1});
  }
  if (spec.is_ordered()) tensors["weight.places"] = parts.places;
  if (spec.own_table) tensors["weight.table"] = table_tensor(parts.table);
  if (spec.own_nested_table) tensors["weight.nested_table"] = table_tensor(parts.nested_table);
  return tensors;
}

// A later version may mean something by them.
void refuse_unknown_tensors(const Import& in, const Parts& parts) {
  const Tensors known = all_but_codes(parts);
  for (const auto& [name, tensor] : in.tensors) {
    if (name.starts_with("weight.") && !known.contains(name)) {
      fail(in.op, "the tensor '", name, "' is no part of this ", parts.spec.format->name,
           " weight; a newer packmul may read it");
    }
  }
}

}  // namespace

// The codes are one flat stream. No layer's float weight has that shape, so a loader that doesn't
// know the layout fails instead of taking the bytes for numbers.
Tensors export_packmul(const Export& out) {
  const Parts& parts = out.parts;
  const Array flat = parts.codes.relabel(DType::kUInt8, {parts.codes.size()});
  Tensors tensors = all_but_codes(parts);
  tensors["weight"] = pack_bits(flat, out.format().bits, DType::kUInt8);
  return tensors;
}

std::optional<std::map<std::string, int64_t>> slice_lengths(const Spec& spec) {
  if (spec.shape.size() < (spec.is_ordered() ? 3 : 2) || spec.axis == 0) return std::nullopt;
  const int64_t elements = element_count({spec.shape.begin() + 1, spec.shape.end()});
  const Shape scales = spec.scale_shape();
  const int64_t groups =
      spec.axis ? element_count({scales.begin() + 1, scales.end()}) : elements / spec.group_size;
  if (elements * spec.format->bits % 8 != 0 || (!spec.axis && elements % spec.group_size != 0) ||
      (spec.is_nested() && groups % spec.scales.super_group != 0)) {
    return std::nullopt;
  }
  std::map<std::string, int64_t> lengths{{"weight", elements * spec.format->bits / 8}};
  for (const Field field : kFields) {
    if (type_of(spec.scales, field)) lengths[tensor_name(spec, field)] = spec.axis ? 1 : groups;
  }
  if (spec.is_nested()) lengths["weight.nested_scales"] = groups / spec.scales.super_group;
  if (spec.is_ordered()) lengths["weight.places"] = 1;
  return lengths;
}

Parts import_packmul(const Import& in) {
  const Spec spec =
      in.recorded_spec(read_spec(concat(in.op, ": 'weight.spec'"), in.get("weight.spec")));
  const Format& format = *spec.format;
  const Shape flat{element_count(spec.shape)};
  const ArrayView& stream =
      in.get("weight", DType::kUInt8, stream_shape(flat, format.bits, DType::kUInt8));
  Parts parts(spec);
  for (const Field field : kFields) {
    const int bits = stored_bits(spec.scales, field);
    const Array& numbers = parts[field];
    if (bits >= 8) {
      in.copy(tensor_name(spec, field), numbers);
    } else if (bits > 0) {
      const Shape shape = stream_shape(numbers.shape(), bits, DType::kUInt8);
      unpack_bits(in.get(tensor_name(spec, field), DType::kUInt8, shape), bits, numbers);
    }
  }
  if (spec.is_ordered()) {
    in.copy("weight.places", parts.places);
    check_places(concat(in.op, ": 'weight.places'"), parts);
  }
  if (spec.has_tensor_scale()) {
    parts.constants.tensor_scale = in.number("weight.tensor_scale");
    parts.constants.tensor_range = in.number("weight.tensor_range");
  }
  if (spec.is_nested()) parts.constants.nested_offset = in.number("weight.nested_offset");
  if (spec.own_table) parts.table = in.table("weight.table");
  if (spec.own_nested_table) parts.nested_table = in.table("weight.nested_table");
  refuse_unknown_tensors(in, parts);
  unpack_bits(stream, format.bits, parts.codes.relabel(DType::kUInt8, flat));
  return parts;
}

}  // namespace packmul::detail
