// Python holds a quantized tensor as two things, a `TensorSpec` and an array of bytes, so that
// PyTorch can treat the bytes as an ordinary tensor.
#pragma once

#include <string>
#include <utility>

#include "arrays.h"
#include "packmul/borrow.h"

namespace packmul::bindings {

/// Valid for as long as `bytes` is.
inline QuantizedTensor borrow(const TensorSpec& spec, const Input& bytes) {
  return packmul::borrow(spec, {static_cast<const std::byte*>(bytes.data()), bytes.nbytes()});
}

/// The text of its spec, and its bytes.
inline std::pair<std::string, NumPy> hand_over(const QuantizedTensor& q) {
  const std::span<const std::byte> bytes = resident_bytes(q);
  // PyTorch has no read-only tensors.
  auto* data = const_cast<std::byte*>(bytes.data());  // NOLINT(*-const-cast)
  return {TensorSpec(q).text(), NumPy(data, {bytes.size()}, owner_of(q), {}, nb::dtype<int8_t>())};
}

}  // namespace packmul::bindings
