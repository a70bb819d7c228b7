// Python holds a quantized tensor as two things, a `Spec` and an array of bytes, so that PyTorch
// can treat the bytes as an ordinary tensor.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "arrays.h"
#include "base/check.h"
#include "layout/spec_record.h"
#include "tensor/packed.h"

namespace packmul::bindings {

struct Spec {
  std::shared_ptr<const detail::Geometry> geometry;

  const detail::Spec& fields() const { return geometry->spec; }
};

inline void check_storage(const Spec& spec, int64_t bytes, const void* address) {
  if (bytes != spec.geometry->nbytes ||
      reinterpret_cast<uintptr_t>(address) % alignof(float) != 0) {
    detail::fail("packmul", "a packed weight of shape ", spec.fields().shape, " is ",
                 spec.geometry->nbytes, " aligned bytes, but its storage has ", bytes);
  }
}

/// Valid for as long as `bytes` is.
inline QuantizedTensor borrow(const Spec& spec, const Input& bytes) {
  const auto* data = static_cast<const std::byte*>(bytes.data());
  check_storage(spec, static_cast<int64_t>(bytes.nbytes()), data);
  const std::shared_ptr<const std::byte> unowned(std::shared_ptr<void>(), data);
  return QuantizedTensor(std::make_shared<const detail::Packed>(spec.geometry, unowned));
}

/// The text of its spec, and its bytes.
inline std::pair<std::string, NumPy> hand_over(const QuantizedTensor& q) {
  const Array text = detail::spec_record(q.packed().spec()).finish();
  // PyTorch has no read-only tensors.
  auto* bytes = const_cast<std::byte*>(q.packed().at(0));  // NOLINT(*-const-cast)
  return {std::string(text.data<char>(), text.size()),
          NumPy(bytes, {static_cast<size_t>(q.nbytes())}, owner_of(q), {}, nb::dtype<int8_t>())};
}

}  // namespace packmul::bindings
