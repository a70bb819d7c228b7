// `exact`: weights are decoded to float32, and each sum is one chain of fused multiply-adds.
#pragma once

#include "cpu/kernel/decoders.h"

namespace packmul::detail::cpu {

/// Calls `visit(input, part, weight)` for every input, in order.
template <class Isa, class Decoder, class Visit>
PACKMUL_INLINE void for_each_weight(const Weights& weights, const Visit& visit) {
  using F32 = typename Isa::F32;
  const Decoder decoder(*weights.tables);
  const int span_bits = std::countr_zero(static_cast<unsigned>(weights.span));
  const SpanScales* all_scales = weights.scales;
  const std::byte* block = weights.lines;
  for (int64_t first = 0, depth = weights.depth; first < depth; first += kBlock) {
    unroll<kQuadsPerBlock>([&](auto quad) PACKMUL_INLINE_LAMBDA {
      Decoder::template prefetch<quad>(block);
      const SpanScales& scales = all_scales[(first + quad / 4 * 16) >> span_bits];
      PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
        const F32 scale = load_vector<F32>(&scales.scale, part);
        const F32 offset = load_vector<F32>(&scales.offset, part);
        F32 elements[kQuad];
        decoder.template elements<quad>(block + part * Isa::kBytes, elements);
        PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
          visit(first + quad * kQuad + i, part, Isa::fma(elements[i], scale, offset));
        }
      }
    });
    block += Decoder::kBlockBytes;
  }
}

template <class Isa, class Decoder>
void multiply_exact_packed(const Weights& weights, const Rows& x, FloatLine* lines) {
  for (int64_t row = 0; row < x.count; ++row) {
    const auto* inputs = reinterpret_cast<const float*>(x.data + row * x.stride);
    Sums<Isa, 1> sums(lines + row);
    for_each_weight<Isa, Decoder>(
        weights, [&](int64_t input, auto part, auto weight) PACKMUL_INLINE_LAMBDA {
          sums.at[0][part] = Isa::fma(weight, splat<Isa>(inputs[input]), sums.at[0][part]);
        });
    sums.store(lines + row);
  }
}

template <class Isa, class Decoder>
void expand_floats(const Weights& weights, std::byte* tile) {
  for_each_weight<Isa, Decoder>(weights,
                                [=](int64_t input, auto part, auto weight) PACKMUL_INLINE_LAMBDA {
                                  store_vector(tile + input * kLineBytes, part, weight);
                                });
}

/// Each tile has its own run of `sums`, `apart` lines from the last.
template <class Isa, int Tiles, int Count>
[[gnu::noinline]] void multiply_float_rows(const Weights& weights, const std::byte* x,
                                           int64_t stride, FloatLine* lines, int64_t apart) {
  using F32 = typename Isa::F32;
  constexpr int kParts = Isa::kParts;
  constexpr int kVectors = Tiles * kParts;
  F32 sums[Count][kVectors];
  PACKMUL_UNROLLED for (int i = 0; i < Count * kVectors; ++i) {
    const int row = i / kVectors;
    const int own = i % kVectors;
    sums[row][own] = load_vector<F32>(lines + own / kParts * apart + row, own % kParts);
  }
  const std::byte* tile = weights.lines;
  const int64_t depth = weights.depth;
#pragma GCC unroll 4
  for (int64_t input = 0; input < depth; ++input) {
    F32 weight[kVectors];
    PACKMUL_UNROLLED for (int i = 0; i < kVectors; ++i) {
      weight[i] =
          load_vector<F32>(tile + (i / kParts * kFloatChunk + input) * kLineBytes, i % kParts);
    }
    PACKMUL_UNROLLED for (int row = 0; row < Count; ++row) {
      const F32 value = splat<Isa>(reinterpret_cast<const float*>(x + row * stride)[input]);
      PACKMUL_UNROLLED for (int i = 0; i < kVectors; ++i) {
        sums[row][i] = Isa::fma(weight[i], value, sums[row][i]);
      }
    }
  }
  PACKMUL_UNROLLED for (int i = 0; i < Count * kVectors; ++i) {
    const int row = i / kVectors;
    const int own = i % kVectors;
    store_vector(lines + own / kParts * apart + row, own % kParts, sums[row][own]);
  }
}

template <class Isa, int Tiles>
void multiply_floats(const Weights& weights, const Rows& x, FloatLine* lines) {
  for_each_row_tile<Isa::kFloatRows, Isa::kFloatRows>(x.count, [&](auto count, int64_t first) {
    multiply_float_rows<Isa, Tiles, count>(weights, x.data + first * x.stride, x.stride,
                                           lines + first, x.count);
  });
}

template <class Isa>
void scale_across(const Weights& weights, const Boundary* boundaries, FloatLine* tile) {
  using F32 = typename Isa::F32;
  for (int64_t span = 0; span * weights.span < weights.depth; ++span) {
    const SpanScales* scales = weights.scales + span;
    for (int part = 0; part < Isa::kParts; ++part) {
      const auto boundary = load_vector<typename Isa::I32>(boundaries + span, part);
      const F32 scale[2]{load_vector<F32>(&scales[0].scale, part),
                         load_vector<F32>(&scales[1].scale, part)};
      const F32 offset[2]{load_vector<F32>(&scales[0].offset, part),
                          load_vector<F32>(&scales[1].offset, part)};
      FloatLine* lines = tile + span * weights.span;
      for (int i = 0, count = weights.span; i < count; ++i) {
        const auto before = i < boundary;
        store_vector(lines + i, part,
                     Isa::fma(load_vector<F32>(lines + i, part), before ? scale[0] : scale[1],
                              before ? offset[0] : offset[1]));
      }
    }
  }
}

}  // namespace packmul::detail::cpu
