// Activations in the form that kernels read: float32, or rounded to int8 span by span.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "cpu/kernels.h"

namespace packmul::detail::cpu {

/// A row-major matrix of floats in someone else's memory.
struct Matrix {
  const void* data;
  DType dtype;
  int64_t rows;
  int64_t columns;
};

/// Each row is padded with zeros to whole blocks.
class Activations {
 public:
  static Activations floats(const Kernels& kernels, const Matrix& x);
  static Activations rounded(const Kernels& kernels, const Matrix& x, int span);
  /// The columns of `x` as rows of floats.
  static Activations transposed(const Kernels& kernels, const Matrix& x);
  /// Rows that are already signed integers, with one scale each.
  static Activations from_codes(const Parts& x, int span);

  /// `count` rows from `first`, starting at `input`, which begins a span.
  Rows rows(int64_t first, int64_t count, int64_t input) const {
    return {data_.get() + first * stride_ + bytes_before(input), stride_, count};
  }

 private:
  Activations(int64_t rows, int64_t columns, int span);

  int64_t bytes_before(int64_t input) const {
    return span_ > 0 ? rounded_bytes(input, span_) : input * int64_t{sizeof(float)};
  }

  int span_;  // 0 for floats
  int64_t padded_;
  int64_t stride_;
  std::unique_ptr<std::byte[]> data_;
};

}  // namespace packmul::detail::cpu
