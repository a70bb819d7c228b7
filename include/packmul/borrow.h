// For frameworks that keep a tensor's memory themselves: it comes apart into a spec and bytes, and
// goes together again with no copy.
//
// The bytes are in the kernels' order, which may change between releases. Files take `to_tensors`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "packmul/tensor.h"

namespace packmul {

namespace detail {
struct Geometry;
}

/// Everything about a tensor but its numbers. Copies are cheap.
class TensorSpec {
 public:
  explicit TensorSpec(const QuantizedTensor& q);
  /// From `text()`. Throws if that is not what it is.
  explicit TensorSpec(std::string_view text);

  std::string text() const;
  const Shape& shape() const;
  /// The size of the tensor's `resident_bytes`.
  int64_t nbytes() const;

  /// For the library and its bindings; not a stable interface.
  explicit TensorSpec(std::shared_ptr<const detail::Geometry> geometry)
      : geometry_(std::move(geometry)) {}
  const std::shared_ptr<const detail::Geometry>& geometry() const { return geometry_; }

 private:
  std::shared_ptr<const detail::Geometry> geometry_;
};

/// They are valid for as long as `q`, or a copy of it, is.
std::span<const std::byte> resident_bytes(const QuantizedTensor& q);

/// A tensor that reads someone else's bytes, and is valid for as long as they are. Throws unless
/// there are `spec.nbytes()` of them, on a multiple of 4. Any content is safe to read.
QuantizedTensor borrow(const TensorSpec& spec, std::span<const std::byte> bytes);

}  // namespace packmul
