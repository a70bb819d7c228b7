#include "packmul/tensor.h"

#include <utility>

#include "tensor/packed.h"

namespace packmul {

QuantizedTensor::QuantizedTensor(std::shared_ptr<const detail::Packed> packed)
    : packed_(std::move(packed)) {}

const Format& QuantizedTensor::format() const { return packed_->format(); }
const Shape& QuantizedTensor::shape() const { return packed_->spec().shape; }
DType QuantizedTensor::dtype() const { return packed_->spec().dtype; }
int64_t QuantizedTensor::group_size() const { return packed_->spec().group_size; }
std::optional<int> QuantizedTensor::axis() const { return packed_->spec().axis; }
bool QuantizedTensor::double_quant() const { return packed_->spec().nested_group_size > 0; }
int64_t QuantizedTensor::nbytes() const { return packed_->geometry().nbytes; }

Array QuantizedTensor::codes() const {
  const detail::Parts parts = detail::unpack(*packed_);
  return format().element == Element::kSigned ? detail::signed_codes(parts) : parts.codes;
}

Array QuantizedTensor::scales() const {
  Array stored = detail::unpack_scales(*packed_, packed_->geometry().scales_at);
  if (stored.dtype() != DType::kUInt8) return stored;
  const detail::ScaleDecoder decode = packed_->scale_decoder();
  Array scales(DType::kFloat32, stored.shape());
  for (int64_t i = 0, count = scales.size(); i < count; ++i) {
    scales.data<float>()[i] = decode(stored.data(), i, i);
  }
  return scales;
}

std::optional<Array> QuantizedTensor::offsets() const {
  if (!format().has_offset()) return std::nullopt;
  return detail::unpack_scales(*packed_, packed_->geometry().offsets_at);
}

}  // namespace packmul
