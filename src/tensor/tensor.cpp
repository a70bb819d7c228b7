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
bool QuantizedTensor::double_quant() const { return packed_->spec().is_nested(); }
int64_t QuantizedTensor::nbytes() const { return packed_->geometry().nbytes; }

Array QuantizedTensor::codes() const {
  detail::Parts parts = detail::unpack(*packed_);
  parts.codes = detail::codes_in_order(parts);
  return format().element == Element::kSigned ? detail::signed_codes(parts) : parts.codes;
}

Array QuantizedTensor::scales() const {
  const detail::Parts parts = detail::unpack_scales(*packed_);
  const bool coded = parts.scales.dtype() == DType::kUInt8;
  return coded ? detail::decode_all(parts, &detail::Scaling::scale) : parts.scales;
}

std::optional<Array> QuantizedTensor::offsets() const {
  if (!format().has_offset()) return std::nullopt;
  const detail::Parts parts = detail::unpack_scales(*packed_);
  const bool coded = parts.offsets.dtype() == DType::kUInt8;
  return coded ? detail::decode_all(parts, &detail::Scaling::offset) : parts.offsets;
}

}  // namespace packmul
