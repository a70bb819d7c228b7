#include "cpu/activations.h"

#include <algorithm>
#include <array>

#include "base/threads.h"
#include "cpu/scratch.h"

namespace packmul::detail::cpu {
namespace {

// Widens `count` inputs of a row, from `first`, with zeros for those past its end.
void widen_padded(const Kernels& kernels, const Matrix& x, int64_t row, int64_t first,
                  int64_t count, float* to) {
  const int64_t real = std::min(count, x.columns - first);
  const int64_t at = (row * x.columns + first) * size_of(x.dtype);
  kernels.widen(static_cast<const std::byte*>(x.data) + at, x.dtype, real, to);
  std::fill(to + real, to + count, 0.0F);
}

}  // namespace

// Rows are an odd number of cache lines apart, so that those of a tile fall in different sets.
Activations::Activations(int64_t rows, int64_t columns, int span)
    : span_(span),
      padded_(round_up(columns, kBlock)),
      stride_((ceil_div(bytes_before(padded_), kCacheLine) | 1) * kCacheLine),
      data_(new std::byte[rows * stride_]) {}

Activations Activations::floats(const Kernels& kernels, const Matrix& x) {
  Activations result(x.rows, x.columns, 0);
  parallel_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      auto* to = reinterpret_cast<float*>(&result.data_[row * result.stride_]);
      widen_padded(kernels, x, row, 0, result.padded_, to);
    }
  });
  return result;
}

Activations Activations::rounded(const Kernels& kernels, const Matrix& x, int span) {
  Activations result(x.rows, x.columns, span);
  parallel_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    alignas(kCacheLine) std::array<float, kFastChunk> values;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t first = 0; first < result.padded_; first += kFastChunk) {
        const int64_t count = std::min<int64_t>(kFastChunk, result.padded_ - first);
        widen_padded(kernels, x, row, first, count, values.data());
        kernels.round[span_index(span)](
            values.data(), count / span,
            &result.data_[row * result.stride_ + result.bytes_before(first)]);
      }
    }
  });
  return result;
}

}  // namespace packmul::detail::cpu
