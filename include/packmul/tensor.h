#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "packmul/array.h"
#include "packmul/format.h"

namespace packmul {

namespace detail {
class Packed;
}

/// An immutable tensor of codes and scales, held once, in the kernels' order. Copies share it.
/// It comes from `quantize` or `from_tensors`.
class QuantizedTensor {
 public:
  const Format& format() const;
  const Shape& shape() const;
  /// The float type that it came from, and that it dequantizes to by default.
  DType dtype() const;
  int64_t group_size() const;
  /// The axis that groups run along, from 0; none if they run over the flattened tensor.
  std::optional<int> axis() const;
  bool double_quant() const;
  /// The bytes really held.
  int64_t nbytes() const;

  /// One code per element, in the tensor's shape: int8 for signed integers, otherwise uint8.
  Array codes() const;
  /// The number that multiplies each group's table entries. The shape is the tensor's, with the
  /// count of groups on `axis()`, or one-dimensional if there is no axis.
  Array scales() const;
  /// Like `scales()`, for the formats that have offsets.
  std::optional<Array> offsets() const;

  /// For the library and its bindings; not a stable interface.
  explicit QuantizedTensor(std::shared_ptr<const detail::Packed> packed);
  const detail::Packed& packed() const { return *packed_; }

 private:
  std::shared_ptr<const detail::Packed> packed_;
};

}  // namespace packmul
