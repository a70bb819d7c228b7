// `fast`: int8 activations times small integer levels, with one float step for each span.
#pragma once

#include "cpu/kernel/decoders.h"

namespace packmul::detail::cpu {

/// The bits of the magnitude that the greatest rounded value must stand for; if `Paired`, of half
/// of it. As integers, magnitudes keep their order, and NaN is the greatest.
template <class Isa, int Span, bool Paired>
PACKMUL_INLINE uint32_t peak_of(const float* x) {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  static constexpr uint8_t kNeighbours[]{4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11};
  U32 peaks{};
  PACKMUL_UNROLLED for (int i = 0; i < Span / Isa::kWidth; ++i) {
    F32 values = load_vector<F32>(x, i);
    if constexpr (Paired) {
      values /= 2;
      const auto others = F32(Isa::shuffle(typename Isa::U8(values), Isa::repeat(kNeighbours)));
      peaks = greater_of<Isa>(peaks, U32((values + others) * (127.0F / 128)) & kMagnitudeMask);
    }
    peaks = greater_of<Isa>(peaks, U32(values) & kMagnitudeMask);
  }
  const auto lanes = __builtin_bit_cast(std::array<uint32_t, Isa::kWidth>, peaks);
  uint32_t peak = 0;
#pragma GCC unroll 1
  for (const uint32_t lane : lanes) peak = std::max(peak, lane);
  return peak;
}

template <class Isa, int Span, bool Paired>
void round_activations(const float* __restrict x, int64_t spans, std::byte* __restrict rounded) {
  constexpr uint32_t kSmallest = bits_of(1e-36F);  // 127 over anything less would overflow
  constexpr float kReach = Paired ? 63.5F : 127;
  constexpr int64_t kBytes = rounded_bytes(Span, Span);
  // In two passes, whose steps are short enough to overlap. Between them, `sum` holds the inverse.
  for (int64_t span = 0; span < spans; ++span) {
    const uint32_t peak = peak_of<Isa, Span, Paired>(x + span * Span);
    const float amax = from_bits(std::max(peak, kSmallest));
    const float scale = peak >= kInfinityBits ? kNaN : peak == 0 ? 0 : amax / kReach;
    store(rounded + span * kBytes, 0, SpanHeader{scale, kReach / amax});
  }
  for (int64_t span = 0; span < spans; ++span, x += Span, rounded += kBytes) {
    const auto [scale, inverse] = load<SpanHeader>(rounded);
    auto* values = reinterpret_cast<int8_t*>(rounded + sizeof(SpanHeader));
    int sum = 0;
#pragma GCC unroll 1
    for (int i = 0; i < Span; ++i) {
      const int value = round_within(x[i] * inverse, -127, 127);
      values[i] = static_cast<int8_t>(value);
      sum += value;
    }
    store(rounded, 0, SpanHeader{scale, scale * static_cast<float>(sum)});
  }
}

/// The float step, for one row's dot products with one span.
template <class Isa>
PACKMUL_INLINE void add_scaled(typename Isa::I32 dots, const SpanScales& scales, int part,
                               const SpanHeader& header, typename Isa::F32& sum) {
  using F32 = typename Isa::F32;
  sum = Isa::fma(load_vector<F32>(&scales.offset, part), splat<Isa>(header.sum), sum);
  sum = Isa::fma(__builtin_convertvector(dots, F32),
                 load_vector<F32>(&scales.scale, part) * header.scale, sum);
}

/// One span, whose first quad is `FirstQuad` of `block`.
template <class Isa, int Span, int FirstQuad, int Count, class Decoder>
PACKMUL_INLINE void add_span(const Decoder& decoder, const std::byte* block,
                             const SpanScales& scales, const std::byte* x, int64_t stride,
                             Sums<Isa, Count>& sums) {
  using Dot = typename Isa::template Dot<Decoder::kTop, Span / kQuad>;
  Dot dots[Count][Isa::kParts];
  unroll<Span / kQuad>([&](auto step) PACKMUL_INLINE_LAMBDA {
    constexpr int kPosition = FirstQuad + step;
    const std::byte* own_block = block + kPosition / kQuadsPerBlock * Decoder::kBlockBytes;
    Decoder::template prefetch<kPosition % kQuadsPerBlock>(own_block);
    typename Dot::Operand levels[Isa::kParts];
    PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
      levels[part] = Dot::operand(
          decoder.template levels<kPosition % kQuadsPerBlock>(own_block + part * Isa::kBytes));
    }
    PACKMUL_UNROLLED for (int row = 0; row < Count; ++row) {
      const auto four =
          typename Isa::I32{} + load<int32_t>(x + row * stride + sizeof(SpanHeader), step);
      PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
        dots[row][part].template add<step>(levels[part], four);
      }
    }
  });
  PACKMUL_UNROLLED for (int row = 0; row < Count; ++row) {
    const auto* header = reinterpret_cast<const SpanHeader*>(x + row * stride);
    PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
      add_scaled<Isa>(dots[row][part].total(), scales, part, *header, sums.at[row][part]);
    }
  }
}

template <class Isa, class Decoder, int Span, int Count>
[[gnu::noinline]] void multiply_fast_rows(const Weights& weights, const std::byte* x,
                                          int64_t stride, FloatLine* lines) {
  constexpr int kStep = std::max(Span, kBlock);
  const Decoder decoder(*weights.tables);
  const std::byte* block = weights.lines;
  const SpanScales* scales = weights.scales;
  Sums<Isa, Count> sums(lines);
  for (int64_t steps = weights.depth / kStep; steps > 0; --steps) {
    unroll<kStep / Span>([&](auto span) PACKMUL_INLINE_LAMBDA {
      add_span<Isa, Span, span * Span / kQuad>(decoder, block, *scales++, x, stride, sums);
      x += rounded_bytes(Span, Span);
    });
    block += kStep / kBlock * Decoder::kBlockBytes;
  }
  sums.store(lines);
}

template <class Isa, class Decoder, int Span>
void multiply_fast(const Weights& weights, const Rows& x, FloatLine* lines) {
  // Each height is built for every decoder and span, so there are few of them.
  for_each_row_tile<Isa::kFastRows, std::min(Isa::kFastRows, 4)>(
      x.count, [&](auto count, int64_t first) {
        multiply_fast_rows<Isa, Decoder, Span, count>(weights, x.data + first * x.stride, x.stride,
                                                      lines + first);
      });
}

template <class Isa, class Decoder>
void expand_levels(const Weights& weights, std::byte* tile) {
  const Decoder decoder(*weights.tables);
  const std::byte* block = weights.lines;
  for (int64_t blocks = weights.depth / kBlock; blocks > 0; --blocks) {
    unroll<kQuadsPerBlock>([&](auto quad) PACKMUL_INLINE_LAMBDA {
      Decoder::template prefetch<quad>(block);
      PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
        store_vector(tile, part, decoder.template levels<quad>(block + part * Isa::kBytes));
      }
      tile += kLineBytes;
    });
    block += Decoder::kBlockBytes;
  }
}

template <class Isa>
void split_levels(int64_t blocks, const Boundary* boundaries, uint8_t zero, std::byte* tile,
                  std::byte* after) {
  using U8 = typename Isa::U8;
  using U32 = typename Isa::U32;
  const U8 zeros = U8{} + zero;
  for (int64_t block = 0; block < blocks; ++block) {
    for (int part = 0; part < Isa::kParts; ++part) {
      const auto boundary = U8(load_vector<U32>(boundaries + block, part) * 0x01010101);
      auto inputs = U8(U32{} + 0x03020100);
      for (int quad = 0; quad < kQuadsPerBlock; ++quad, inputs += kQuad) {
        const int64_t line = (block * kQuadsPerBlock + quad) * kLineBytes;
        const U8 levels = load_vector<U8>(tile + line, part);
        store_vector(tile + line, part, inputs < boundary ? levels : zeros);
        store_vector(after + line, part, inputs < boundary ? zeros : levels);
      }
    }
  }
}

}  // namespace packmul::detail::cpu
