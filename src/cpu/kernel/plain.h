// Float weights read where they lie, for the layers of a model that were never packed. Lanes run
// along the inputs, so nothing is transposed, and they are added up in a fixed order at the end.
#pragma once

#include "cpu/kernel/convert.h"
#include "cpu/kernel/elementary.h"

namespace packmul::detail::cpu {

/// Outputs in a register tile.
inline constexpr int kPlainOutputs = 4;

/// The rows of `x` are padded with zeros to whole vectors.
template <class Isa, ScaleType Type, int Count>
[[gnu::noinline]] void multiply_plain_tile(const std::byte* weights, int64_t outputs, int64_t depth,
                                           const std::byte* x, int64_t stride, float* sums) {
  using F32 = typename Isa::F32;
  constexpr int64_t kSize = scale_bytes(Type);
  const std::byte* rows[kPlainOutputs];
  PACKMUL_UNROLLED for (int i = 0; i < kPlainOutputs; ++i) {
    rows[i] = weights + std::min<int64_t>(i, outputs - 1) * depth * kSize;
  }
  F32 lanes[Count][kPlainOutputs]{};
  const auto add_vector = [&](int64_t part, const auto& read) PACKMUL_INLINE_LAMBDA {
    PACKMUL_UNROLLED for (int i = 0; i < kPlainOutputs; ++i) {
      const F32 weight = read(rows[i] + part * Isa::kWidth * kSize);
      PACKMUL_UNROLLED for (int row = 0; row < Count; ++row) {
        lanes[row][i] = Isa::fma(weight, load_vector<F32>(x + row * stride, part), lanes[row][i]);
      }
    }
  };
  const int64_t parts = depth / Isa::kWidth;
  for (int64_t part = 0; part < parts; ++part) {
    add_vector(part, [&](const std::byte* from) PACKMUL_INLINE_LAMBDA {
      __builtin_prefetch(from + kPlainOutputs * depth * kSize);
      return load_floats<Isa, Type>(from, 0);
    });
  }
  if (const int64_t rest = depth % Isa::kWidth; rest > 0) {
    add_vector(parts, [&](const std::byte* from) PACKMUL_INLINE_LAMBDA {
      std::byte padded[Isa::kBytes]{};
      copy_bytes(padded, from, rest * kSize);
      return load_floats<Isa, Type>(padded, 0);
    });
  }
  PACKMUL_UNROLLED for (int i = 0; i < Count * kPlainOutputs; ++i) {
    const int row = i / kPlainOutputs;
    sums[row * kLanes + i % kPlainOutputs] += sum_of_lanes<Isa>(lanes[row][i % kPlainOutputs]);
  }
}

template <class Isa>
void multiply_plain(const void* weights, DType dtype, int64_t outputs, int64_t depth, Rows x,
                    FloatLine* sums) {
  using enum ScaleType;
  constexpr int kRows = std::min(4, Isa::kSumRegisters / kPlainOutputs);
  const int64_t row_bytes = depth * size_of(dtype);
  for_each_row_tile<kRows, kRows>(x.count, [&](auto count, int64_t first) {
    const auto tile = dtype == DType::kFloat32   ? multiply_plain_tile<Isa, kFloat32, count>
                      : dtype == DType::kFloat16 ? multiply_plain_tile<Isa, kFloat16, count>
                                                 : multiply_plain_tile<Isa, kBFloat16, count>;
    for (int64_t output = 0; output < outputs; output += kPlainOutputs) {
      tile(static_cast<const std::byte*>(weights) + output * row_bytes, outputs - output, depth,
           x.data + first * x.stride, x.stride, reinterpret_cast<float*>(sums + first) + output);
    }
  });
}

}  // namespace packmul::detail::cpu
