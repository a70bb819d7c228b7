// Attention over one page of the cache. Each score and each weighted value is one chain of fused
// multiply-adds in a lane of its own, so the shape of a tile never shows in a result.
#pragma once

#include "cpu/kernel/convert.h"
#include "cpu/kernel/layers.h"

namespace packmul::detail::cpu {

/// Queries that pass over a page together.
template <class Isa>
inline constexpr int kQueryRows = std::min(6, Isa::kSumRegisters / Isa::kParts);

/// `sums[row][column] += factors[row][step] * matrix[step][column]`, for `steps` in order.
struct Weighing {
  const float* factors;
  int64_t factor_stride;
  const std::byte* matrix;
  int64_t columns;  ///< A multiple of 16.
  int64_t steps;
  float* sums;
  int64_t sum_stride;
  bool from_zero;  ///< Instead of from what `sums` holds.
};

template <class Isa, ScaleType Type, int Count, int Lines>
PACKMUL_INLINE void weigh_lines(const Weighing& job, int64_t column) {
  using F32 = typename Isa::F32;
  constexpr int kVectors = Lines * Isa::kParts;
  constexpr int kBytes = Lines * kLanes * scale_bytes(Type);
  F32 sums[Count][kVectors];
  PACKMUL_UNROLLED for (int i = 0; i < Count * kVectors; ++i) {
    const float* row = job.sums + i / kVectors * job.sum_stride + column;
    sums[i / kVectors][i % kVectors] = job.from_zero ? F32{} : load_vector<F32>(row, i % kVectors);
  }
  const std::byte* matrix = job.matrix + column * scale_bytes(Type);
  const int64_t stride = job.columns * scale_bytes(Type);
  if (job.steps < 1) __builtin_unreachable();
  for (int64_t step = 0; step < job.steps; ++step, matrix += stride) {
    PACKMUL_UNROLLED for (int at = 0; at < kBytes; at += kCacheLine) {
      __builtin_prefetch(matrix + at + kPrefetchBytes);
    }
    F32 values[kVectors];
    PACKMUL_UNROLLED for (int i = 0; i < kVectors; ++i) {
      values[i] = load_floats<Isa, Type>(matrix, i);
    }
    PACKMUL_UNROLLED for (int row = 0; row < Count; ++row) {
      const F32 factor = splat<Isa>(job.factors[row * job.factor_stride + step]);
      PACKMUL_UNROLLED for (int i = 0; i < kVectors; ++i) {
        sums[row][i] = Isa::fma(values[i], factor, sums[row][i]);
      }
    }
  }
  PACKMUL_UNROLLED for (int i = 0; i < Count * kVectors; ++i) {
    store_vector(job.sums + i / kVectors * job.sum_stride + column, i % kVectors,
                 sums[i / kVectors][i % kVectors]);
  }
}

template <class Isa, ScaleType Type, int Count>
[[gnu::noinline]] void weigh(Weighing job) {
  constexpr int kLines =
      std::bit_floor(std::min(4U, unsigned{Isa::kSumRegisters / (Count * Isa::kParts)}));
  int64_t column = 0;
  for (; column + kLines * kLanes <= job.columns; column += kLines * kLanes) {
    weigh_lines<Isa, Type, Count, kLines>(job, column);
  }
  if constexpr (kLines > 1) {
    for (; column < job.columns; column += kLanes) weigh_lines<Isa, Type, Count, 1>(job, column);
  }
}

/// Turns a query's scores into weights.
template <class Isa>
[[gnu::noinline]] SoftmaxTotals soften(float* scores, int64_t count, float cap) {
  if (cap != 0) soft_cap<Isa>(cap, count, scores);
  // A NaN need not be found here, as its weight will be NaN.
  auto best = splat<Isa>(-kInfinity);
  for_each_stretch<Isa>(count, [&](auto at) PACKMUL_INLINE_LAMBDA {
    best = at_least(best, at.load(scores, -kInfinity));
  });
  const float most = greatest_of_lanes<Isa>(best);
  return {most, exponentiate<Isa>(scores, most, 1, count, scores)};
}

template <class Isa, ScaleType Type, int Count>
void attend_rows(const HeadPage& page, const float* queries, const Visible* visible, float cap,
                 float* softmaxes) {
  const int64_t width = page.width;
  const int64_t stride = softmax_floats(width);
  Visible any = visible[0];
  Visible all = visible[0];
  for (int row = 1; row < Count; ++row) {
    any = {std::min(any.begin, visible[row].begin), std::max(any.end, visible[row].end)};
    all = {std::max(all.begin, visible[row].begin), std::min(all.end, visible[row].end)};
  }
  all.end = std::max(all.begin, all.end);
  const bool together = any.begin == all.begin && all.begin < all.end;  // at the start

  alignas(kCacheLine) float scores[Count][kPagePositions];
  for (int first = any.begin / kStripPositions * kStripPositions; first < any.end;
       first += kStripPositions) {
    weigh<Isa, Type, Count>({queries, width, page.keys + first * width * scale_bytes(Type),
                             kStripPositions, width, scores[0] + first, kPagePositions, true});
  }
  for (int row = 0; row < Count; ++row) {
    const auto [begin, end] = visible[row];
    if (!together) std::fill_n(softmaxes + row * stride, width, 0.0F);
    store(softmaxes + row * stride + width, 0, soften<Isa>(scores[row] + begin, end - begin, cap));
  }

  // A value that a query can't see is never touched: even a weight of 0 would let its NaN in.
  const auto weigh_values = [&](auto rows, int row, int begin, int end) PACKMUL_INLINE_LAMBDA {
    if (begin >= end) return;
    weigh<Isa, Type, rows>({scores[row] + begin, kPagePositions,
                            page.values + begin * width * scale_bytes(Type), width, end - begin,
                            softmaxes + row * stride, stride, together && begin == all.begin});
  };
  for (int row = 0; row < Count; ++row) {
    weigh_values(Constant<1>{}, row, visible[row].begin, std::min(all.begin, visible[row].end));
  }
  weigh_values(Constant<Count>{}, 0, all.begin, all.end);
  for (int row = 0; row < Count; ++row) weigh_values(Constant<1>{}, row, all.end, visible[row].end);
}

template <class Isa>
void attend(const HeadPage& page, const float* queries, const Visible* visible, int64_t rows,
            float cap, float* softmaxes) {
  for_each_row_tile<kQueryRows<Isa>, kQueryRows<Isa>>(rows, [&](auto count, int64_t first) {
    const auto tile = page.dtype == DType::kFloat16 ? attend_rows<Isa, ScaleType::kFloat16, count>
                                                    : attend_rows<Isa, ScaleType::kFloat32, count>;
    tile(page, queries + first * page.width, visible + first, cap,
         softmaxes + first * softmax_floats(page.width));
  });
}

template <class Isa>
void merge(const float* softmax, int64_t width, float* into) {
  using F32 = typename Isa::F32;
  const auto added = load<SoftmaxTotals>(softmax + width);
  const auto held = load<SoftmaxTotals>(into + width);
  const float most = std::max(held.greatest, added.greatest);
  const F32 keep = exponential<Isa>(splat<Isa>(held.greatest - most));
  const F32 take = exponential<Isa>(splat<Isa>(added.greatest - most));
  for (int64_t i = 0; i < width / Isa::kWidth; ++i) {
    store_vector(into, i,
                 Isa::fma(load_vector<F32>(softmax, i), take, load_vector<F32>(into, i) * keep));
  }
  store(into + width, 0, SoftmaxTotals{most, added.weight * take[0] + held.weight * keep[0]});
}

}  // namespace packmul::detail::cpu
