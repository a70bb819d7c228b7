#include "packmul/borrow.h"

#include "layout/spec_record.h"
#include "ops/checks.h"
#include "tensor/packed.h"

namespace packmul {

TensorSpec::TensorSpec(const QuantizedTensor& q) : geometry_(q.packed().shared_geometry()) {}

TensorSpec::TensorSpec(std::string_view text)
    : geometry_(std::make_shared<const detail::Geometry>(
          detail::read_spec("spec", {text.data(), DType::kUInt8, {std::ssize(text)}}))) {}

std::string TensorSpec::text() const {
  const Array record = detail::spec_record(geometry_->spec).finish();
  return {record.data<char>(), static_cast<size_t>(record.size())};
}

const Shape& TensorSpec::shape() const { return geometry_->spec.shape; }
int64_t TensorSpec::nbytes() const { return geometry_->nbytes; }

std::span<const std::byte> resident_bytes(const QuantizedTensor& q) {
  return {q.packed().at(0), static_cast<size_t>(q.nbytes())};
}

QuantizedTensor borrow(const TensorSpec& spec, std::span<const std::byte> bytes) {
  detail::check_storage(*spec.geometry(), bytes.data(), std::ssize(bytes));
  const std::shared_ptr<const std::byte> unowned(std::shared_ptr<void>(), bytes.data());
  return QuantizedTensor(std::make_shared<const detail::Packed>(spec.geometry(), unowned));
}

}  // namespace packmul
