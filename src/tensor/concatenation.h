// Making a large tensor from slabs along its first axis, so that no plain form of all of it exists.
#pragma once

#include <memory>

#include "tensor/packed.h"

namespace packmul::detail {

/// Slabs must be alike in all but length, and share no scale. Those of a matrix must end on panels.
class Concatenation {
 public:
  Concatenation(const Packed& first, int64_t length);

  void add(const Packed& slab);
  QuantizedTensor finish() const;

 private:
  std::shared_ptr<const Geometry> geometry_;
  std::shared_ptr<std::byte> bytes_;
  int64_t rows_ = 0;  // so far, over all the matrices
};

}  // namespace packmul::detail
