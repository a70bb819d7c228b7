// Joining resident tensors along the first axis, one at a time, as format/rows.h defines it.
#pragma once

#include <memory>
#include <vector>

#include "tensor/packed.h"

namespace packmul::detail {

/// Whole matrices, and rows that end on a panel, are copied as they lie. So a large tensor can be
/// made of such pieces with no plain form of all of it.
class Concatenation {
 public:
  /// The pieces' first axes must add up to `length`.
  explicit Concatenation(int64_t length) : length_(length) {}

  void add(const Packed& piece);
  QuantizedTensor finish() const;

 private:
  void start(const Packed& first);
  void copy(const Packed& piece);

  int64_t length_;
  std::shared_ptr<const Geometry> geometry_;
  std::shared_ptr<std::byte> bytes_;
  int64_t added_ = 0;           // of the first axis
  std::vector<Parts> waiting_;  // until they end on a panel
};

/// Joining these is stacking.
QuantizedTensor with_leading_axis(const QuantizedTensor& q);

}  // namespace packmul::detail
