// Which rows a block of a product takes, and how its sums become results.
#pragma once

#include "gpu/kernel/arrays.h"

INLINE Band find_band(ARGUMENTS ProductArguments& product, const DEVICE uint8_t* bands,
                      int64_t index, int height) {
  if (product.listed_bands == 0) {
    return {index * height, least(height, product.rows - index * height), 0};
  }
  return {get<int64_t>(bands, 3 * index), get<int64_t>(bands, 3 * index + 1),
          get<int64_t>(bands, 3 * index + 2)};
}

INLINE void put_result(ARGUMENTS ResultArguments& result, DEVICE uint8_t* out,
                       const DEVICE uint8_t* extra, int64_t matrix, int64_t row, int64_t column,
                       float sum) {
  const int64_t index = row * result.outputs + column;
  const int dtype = int(result.extra_dtype);
  if (matrix == kSpoiltRows) {
    sum = not_a_number();
  } else if (matrix == kOtherRows) {
    sum = result.extra == kCopyOtherRows ? get_float(extra, dtype, index) : 0.0F;
  } else if (result.extra == kAddToEachRow || result.extra == kAddToAll) {
    sum += get_float(extra, dtype, result.extra == kAddToAll ? index : column);
  }
  put_float(out, int(result.dtype), index, sum);
}
