// Our own layout, which holds any tensor and describes itself. docs/checkpoints.md specifies it.
#include "layout/bitstream.h"
#include "layout/exchange.h"
#include "layout/json.h"
#include "layout/spec_record.h"

namespace packmul::detail {

// The codes are one flat stream. No layer's float weight has that shape, so a loader that doesn't
// know the layout fails instead of taking the bytes for numbers.
Tensors export_packmul(const Export& out) {
  const Parts& parts = out.parts;
  const Spec& spec = parts.spec;
  const Array flat = parts.codes.relabel(DType::kUInt8, {parts.codes.size()});
  Tensors tensors{{"weight", pack_bits(flat, out.format().bits, DType::kUInt8)},
                  {"weight.spec", spec_record(spec).finish()},
                  {"weight.scales", parts.scales}};
  if (out.format().has_offset()) tensors["weight.offsets"] = parts.offsets;
  if (out.format().family == Family::kNvfp4) {
    tensors["weight.tensor_scale"] = scalar_tensor(parts.constants.tensor_scale, {1});
    tensors["weight.tensor_range"] = scalar_tensor(parts.constants.tensor_range, {1});
  }
  if (spec.nested_group_size > 0) {
    tensors["weight.nested_scales"] = parts.nested_scales;
    tensors["weight.nested_offset"] = scalar_tensor(parts.constants.nested_offset, {1});
  }
  if (spec.own_table) tensors["weight.table"] = table_tensor(parts.table);
  if (spec.own_nested_table) tensors["weight.nested_table"] = table_tensor(parts.nested_table);
  return tensors;
}

Parts import_packmul(const Import& in) {
  const Spec spec =
      in.recorded_spec(read_spec(concat(in.op, ": 'weight.spec'"), in.get("weight.spec")));
  const Format& format = *spec.format;
  const Shape flat{element_count(spec.shape)};
  const ArrayView& stream =
      in.get("weight", DType::kUInt8, stream_shape(flat, format.bits, DType::kUInt8));
  Parts parts(spec);
  in.copy("weight.scales", parts.scales);
  if (format.has_offset()) in.copy("weight.offsets", parts.offsets);
  if (format.family == Family::kNvfp4) {
    parts.constants.tensor_scale = in.number("weight.tensor_scale");
    parts.constants.tensor_range = in.number("weight.tensor_range");
  }
  if (spec.nested_group_size > 0) {
    in.copy("weight.nested_scales", parts.nested_scales);
    parts.constants.nested_offset = in.number("weight.nested_offset");
  }
  if (spec.own_table) parts.table = in.table("weight.table");
  if (spec.own_nested_table) parts.nested_table = in.table("weight.nested_table");
  unpack_bits(stream, format.bits, parts.codes.relabel(DType::kUInt8, flat));
  return parts;
}

}  // namespace packmul::detail
