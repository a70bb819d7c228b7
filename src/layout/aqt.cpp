// AQT's tensors, as MaxText serves them: `qvalue` is int8, and `scale` is float32 with length 1
// along the one axis that shares it.
#include "layout/exchange.h"

namespace packmul::detail {
namespace {

constexpr std::string_view kFormats = "int2 to int8";

}  // namespace

Tensors export_aqt(const Export& out) {
  const Spec& spec = out.spec();
  out.require_format(out.format().family == Family::kInteger, kFormats);
  if (!spec.axis || spec.scale_shape()[*spec.axis] != 1) {
    fail(out.op, "the layout needs one group for a whole axis (group_size=-1), not groups of ",
         spec.group_size, " in shape ", spec.shape);
  }
  return {{"qvalue", signed_codes(out.parts)}, {"scale", out.parts.scales}};
}

Parts import_aqt(const Import& in) {
  const Format& format = in.format("int8");
  in.require_format(format.family == Family::kInteger, format, kFormats);
  const ArrayView& values = in.get("qvalue", DType::kInt8);
  const Shape& scale_shape = in.get("scale", DType::kFloat32).shape;
  std::optional<int> axis;
  for (int d = 0; d < std::ssize(values.shape); ++d) {
    Shape reduced = values.shape;
    reduced[d] = 1;
    if (reduced == scale_shape) axis = d;
  }
  if (!axis) {
    fail(in.op, "'scale' must have the shape of 'qvalue', ", values.shape,
         ", with one length replaced by 1, not ", scale_shape);
  }
  Parts parts(
      in.recorded_spec(make_spec(in.op, format, values.shape, DType::kFloat32, kWholeRow, axis)));
  in.copy("scale", parts.scales);
  const int half = 1 << (format.bits - 1);
  for (int64_t i = 0, count = parts.codes.size(); i < count; ++i) {
    const int value = (load<uint8_t>(values.data, i) ^ 128) - 128;
    if (value < -half || value >= half) {
      fail(in.op, "'qvalue' has ", value, " at index ", unravel(i, values.shape),
           ", which is outside ", format.name);
    }
    parts.codes.data<uint8_t>()[i] = static_cast<uint8_t>(value & (2 * half - 1));
  }
  return parts;
}

}  // namespace packmul::detail
