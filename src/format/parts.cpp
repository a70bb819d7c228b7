#include "format/parts.h"

#include <algorithm>
#include <utility>

namespace packmul::detail {

Parts::Parts(Spec spec_in)
    : spec(std::move(spec_in)),
      codes(DType::kUInt8, spec.shape),
      scales(spec.scale_dtype, spec.scale_shape()),
      offsets(spec.scale_dtype, spec.format->has_offset() ? spec.scale_shape() : Shape{0}),
      nested_scales(DType::kFloat32, {spec.nested_scale_count()}),
      table(spec.format->table),
      nested_table(dynamic_table()) {}

Array signed_codes(const Parts& parts) {
  Array extended(DType::kInt8, parts.spec.shape);
  const int sign = 1 << (parts.spec.format->bits - 1);
  const uint8_t* codes = parts.codes.data<uint8_t>();
  std::transform(codes, codes + extended.size(), extended.data<int8_t>(),
                 [=](uint8_t code) { return static_cast<int8_t>((code ^ sign) - sign); });
  return extended;
}

const Table& dynamic_table() {
  static const Table& table = find_format("dynamic8").table;
  return table;
}

ScaleDecoder scale_decoder(const Parts& parts) {
  return {parts.spec.scale_type(), parts.constants, parts.spec.nested_group_size,
          parts.nested_scales.data(), parts.nested_table.data()};
}

}  // namespace packmul::detail
