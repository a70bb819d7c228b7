// Reading and writing arrays of the three float types.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/memory.h"
#include "format/narrow_floats.h"

namespace packmul::detail {

/// A run of elements of an array: `count` of them, from `first`, `stride` apart.
struct Slice {
  int64_t first = 0;
  int64_t count = 0;
  int64_t stride = 1;
};

/// Reads a slice of an array of any of the three float types.
void read_floats(const void* array, DType dtype, Slice slice, float* values);
/// Writes one. What is too large for the type becomes Inf.
void write_floats(void* array, DType dtype, Slice slice, const float* values);
/// Clamps the finite values to the range of `dtype`.
void saturate(DType dtype, float* values, int64_t count);

}  // namespace packmul::detail
