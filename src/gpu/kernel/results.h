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

/// A weight with an order of columns has a reordered copy of the rows for each of its sections.
INLINE const DEVICE uint8_t* rows_for(ARGUMENTS ProductArguments& product, const DEVICE uint8_t* x,
                                      int64_t output) {
  if (!kOrdered) return x;
  return x + uint32_t(output) / uint32_t(product.weight.section_rows) * product.rows *
                 product.depth * 2;
}

INLINE bool takes_extra(ARGUMENTS ResultArguments& result, int64_t matrix) {
  return result.extra == kCopyOtherRows ? matrix == kOtherRows : result.extra != kNoExtra;
}

INLINE float result_of(int64_t matrix, float sum, float extra) {
  return matrix == kSpoiltRows ? not_a_number() : matrix == kOtherRows ? extra : sum + extra;
}

INLINE void put_result(ARGUMENTS ResultArguments& result, DEVICE uint8_t* out,
                       const DEVICE uint8_t* extra, int64_t matrix, int64_t row, int64_t column,
                       float sum) {
  const int64_t index = row * result.outputs + column;
  const int64_t place = result.extra == kAddToEachRow ? column : index;
  const float added =
      takes_extra(result, matrix) ? get_float(extra, int(result.extra_array.dtype), place) : 0.0F;
  put_float(out, int(result.array.dtype), index, result_of(matrix, sum, added));
}

/// The same for an octet, or as much of one as the row has.
INLINE void put_results(ARGUMENTS ResultArguments& result, DEVICE uint8_t* out,
                        const DEVICE uint8_t* extra, int64_t matrix, int64_t row, int64_t column,
                        Floats sums) {
  const Stretch stretch = {row * result.outputs + column, result.outputs - column, 1};
  if (matrix < 0 || result.extra != kNoExtra) {
    Floats added = {};
    if (takes_extra(result, matrix)) {
      added =
          get_floats(extra, int(result.extra_array.dtype), result.extra_array.aligned != 0,
                     {result.extra == kAddToEachRow ? column : stretch.first, stretch.count, 1});
    }
    UNROLLED for (int i = 0; i < kOctet; ++i) sums.at[i] =
        result_of(matrix, sums.at[i], added.at[i]);
  }
  put_floats(out, int(result.array.dtype), result.array.aligned != 0, stretch, sums);
}
