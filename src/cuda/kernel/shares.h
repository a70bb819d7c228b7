// What one thread of `stages` holds. With g = lane / 4 and t = lane % 4, it has outputs 4g to
// 4g + 3 of its warp's 32. They are lines g and g + 8 of two of the tensor cores' left factors.
#pragma once

#include "cuda/kernel/slabs.h"
#include "cuda/kernel/tensor_cores.h"

/// Tensor cores take a step in parts of sixteen inputs.
constexpr int kParts = kStep / 16;

/// Of a part: inputs 2t and 2t + 1, which are pair 0, and the two that are eight further on.
struct Weights {
  Words at[2];

  INLINE uint32_t& operator()(int output, int pair) {
    return at[output / 2].at[output % 2 + 2 * pair];
  }
};

/// Of every eight rows, rows 2t and 2t + 1.
struct Sums {
  Fragment at[2][kRows / 8];

  INLINE float& operator()(int output, int eight, int row) {
    return at[output / 2][eight].at[output % 2 * 2 + row];
  }
};

struct alignas(8) TwoWords {
  uint32_t at[2];
};
