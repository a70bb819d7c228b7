// Activations in the form that kernels read: float32, or rounded to int8 span by span.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/kernels.h"
#include "format/parts.h"

namespace packmul::detail::cpu {

/// A row-major matrix of floats in someone else's memory.
struct Matrix {
  const void* data;
  DType dtype;
  int64_t rows;
  int64_t columns;
};

/// Writes column c of `x`, as float32, at `to + c * stride`.
void transpose(const Kernels& kernels, const Matrix& x, float* to, int64_t stride);

/// Real models have a few channels far larger than the rest, and a span that holds one rounds its
/// neighbours coarsely: enough to raise GPT-2's perplexity by 8%. So where a span's scale stands
/// out from its row's, what rounding left over is rounded in turn, and multiplied in a second pass.
/// This is done for `kPatch` inputs at a time.
inline constexpr int kPatch = 64;

/// Consecutive rows that have leftovers for the same inputs.
struct Patch {
  int64_t input;
  int64_t first_row;
  int64_t rows;
};

/// Each row is padded with zeros to whole blocks.
class Activations {
 public:
  Activations() = default;

  static Activations of(const Kernels& kernels, const Matrix& x, Form form);
  static Activations floats(const Kernels& kernels, const Matrix& x) { return of(kernels, x, {}); }
  /// The columns of `x` as rows of floats.
  static Activations transposed(const Kernels& kernels, const Matrix& x);
  /// Rows that are already signed integers, with one scale each, or else with a scale of 1.
  static Activations from_codes(const Parts& x, int span, bool scaled);

  /// Makes room for rows that are then set one by one. It allocates only to grow.
  void reshape(int64_t rows, int64_t columns, Form form);
  /// Sets a row from a matrix of one row. Threads may set different rows at once.
  void set_row(const Kernels& kernels, int64_t row, const Matrix& x);
  void copy_row(int64_t from, int64_t to);

  /// `count` rows from `first`, starting at `input`, which begins a span.
  Rows rows(int64_t first, int64_t count, int64_t input) const {
    return {data_.data() + first * stride_ + bytes_before(input), stride_, count};
  }

  /// The patches among some rows, in order of input.
  void find_patches(int64_t first, int64_t count, std::vector<Patch>& patches) const;

  Rows leftovers(const Patch& patch) const {
    return {leftovers_.data() + patch.first_row * stride_ + bytes_before(patch.input), stride_,
            patch.rows};
  }

 private:
  void round_leftovers(const Kernels& kernels, const Matrix& x, int64_t row);

  int64_t bytes_before(int64_t input) const {
    return form_.span > 0 ? rounded_bytes(input, form_.span) : input * int64_t{sizeof(float)};
  }

  Form form_;
  int64_t padded_ = 0;
  int64_t stride_ = 0;
  Buffer<std::byte> data_;
  Buffer<std::byte> leftovers_;  // laid out like `data_`, but written only where patched
  int64_t chunks_ = 0;
  std::vector<uint16_t> patched_;  // for each chunk of each row, a bit for each `kPatch` inputs
};

}  // namespace packmul::detail::cpu
