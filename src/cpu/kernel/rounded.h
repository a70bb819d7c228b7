// `fast` for weights that have no fixed levels: the wider minifloats, and any weight that is summed
// across its groups. Each span of a row is rounded to 8 bits under a scale of its own.
//
// A span that holds one weight far above the rest rounds those coarsely. So the error is estimated
// on the way, and a chunk that passes its share of the bound has its leftovers multiplied too.
#pragma once

#include "cpu/kernel/decoders.h"

namespace packmul::detail::cpu {

/// Squared errors are counted in twelfths of a squared step, so that a rounded weight brings one. A
/// level may bring this much of its square: paired activations err by 0.8%, and the two together
/// must stay under 1.2%. What is over that is its *excess*.
inline constexpr float kShareOfSquare = 12 * 0.0085F * 0.0085F;

/// The excess of each sixteenth of a minifloat's table of levels, as bytes that sum without
/// overflow.
constexpr std::array<uint8_t, 16> minifloat_excesses(int fraction_bits) {
  std::array<uint8_t, 16> excesses{};
  for (int i = 0; i < 16; ++i) {
    const float level = 4 * Minifloat{3, fraction_bits}.decode((4 * i + 1) << fraction_bits >> 3);
    const float excess = (i / 2 <= fraction_bits ? 1.0F : 0.0F) - level * level * kShareOfSquare;
    excesses.at(i) = static_cast<uint8_t>(std::max(static_cast<int>(excess + 16.5F) - 16, -7));
  }
  return excesses;
}

/// A chunk of one panel while it is rounded.
template <class Isa, int Span>
class RoundedChunk {
 public:
  using F32 = typename Isa::F32;
  using U8 = typename Isa::U8;
  static constexpr int kQuads = Span / kQuad;

  PACKMUL_INLINE RoundedChunk(std::byte* tile, SpanScales* scales) : tile_(tile), scales_(scales) {}

  PACKMUL_INLINE void set_levels(int64_t span, int quad, int part, U8 levels) {
    store_vector(tile_ + (span * kQuads + quad) * kLineBytes, part, levels);
  }

  PACKMUL_INLINE void set_scale(int64_t span, int part, F32 scale, F32 excess) {
    constexpr auto kShift = static_cast<float>(Isa::level_bias(kPairedTop) - kPairedZero);
    store_vector(&scales_[span].scale, part, scale);
    store_vector(&scales_[span].offset, part, scale * kShift);
    excess_[span][part] = excess;
    largest_[part] =
        greater_of<Isa>(F32(typename Isa::U32(scale) & kMagnitudeMask), largest_[part]);
  }

  /// Whether the error of all the rows together is too large. In SmolLM2, that of one row or
  /// another would be in a fifth of the chunks.
  PACKMUL_INLINE bool is_coarse(int64_t spans) const {
    uint32_t bits = 0;
    for (const uint32_t each : __builtin_bit_cast(std::array<uint32_t, kLanes>, largest_)) {
      bits = std::max(bits, each);
    }
    const float unit = from_bits(bits);
    const float inverse = 1 / unit;  // or the squares could leave float's range
    float total = 0;
    for (int part = 0; part < Isa::kParts; ++part) {
      F32 rows{};
      for (int64_t span = 0; span < spans; ++span) {
        const F32 share = load_vector<F32>(&scales_[span].scale, part) * inverse;
        rows += share * share * excess_[span][part];
      }
      const auto lanes = __builtin_bit_cast(std::array<float, Isa::kWidth>, rows);
      for (const float row : lanes) total += std::isnan(row) ? 0 : row;
    }
    return total > 0;
  }

 private:
  std::byte* tile_;
  SpanScales* scales_;
  F32 largest_[Isa::kParts]{};
  F32 excess_[kFastChunk / Span][Isa::kParts];
};

/// The scale is a power of two that leaves the span's eight highest binades in the table of levels.
/// Weights in the upper half of those stay exact, and all of it is done on bytes.
template <class Isa, class Decoder, int Span>
bool round_minifloats(const Weights& weights, std::byte* tile, SpanScales* scales) {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  using U8 = typename Isa::U8;
  static constexpr Minifloat kType = Decoder::kType;
  constexpr int kQuads = Span / kQuad;
  constexpr int kStep = std::max(Span, kBlock);
  constexpr uint8_t kBinade = 1 << kType.fraction_bits;
  constexpr uint8_t kExponent = Decoder::kSign - kBinade;
  constexpr uint8_t kLastBinade = 7 * kBinade;
  static constexpr auto kExcesses = minifloat_excesses(kType.fraction_bits);
  constexpr int kFirstSpecial = kType.exponent_bits == 5 ? 0x7C : kE4M3NaN;
  static constexpr uint8_t kSwaps[2][16]{{1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14},
                                         {2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13}};
  const Decoder decoder(*weights.tables);
  const SpanScales* stored = weights.scales;
  RoundedChunk<Isa, Span> chunk(tile, scales);

  const auto round_span = [&](const std::byte* block, auto first_quad, int64_t span,
                              int part) PACKMUL_INLINE_LAMBDA {
    const auto block_of = [&](int quad) PACKMUL_INLINE_LAMBDA {
      return block + (first_quad + quad) / kQuadsPerBlock * Decoder::kBlockBytes;
    };
    const auto codes_of = [&](auto quad) PACKMUL_INLINE_LAMBDA {
      constexpr int kInBlock = (first_quad + quad) % kQuadsPerBlock;
      return Decoder::template codes<kInBlock>(block_of(quad) + part * Isa::kBytes);
    };
    U8 peak{};
    U8 floor{};  // the code that is the table's first
    if constexpr (kType.exponent_bits > 3) {
      unroll<kQuads>([&](auto quad) PACKMUL_INLINE_LAMBDA {
        peak = greater_of<Isa>(peak, codes_of(quad) & Decoder::kMagnitude);
      });
      PACKMUL_UNROLLED for (const auto& swap : kSwaps) {
        peak = greater_of<Isa>(peak, Isa::shuffle(peak, Isa::repeat(swap)));
      }
      floor = Isa::subtract_to_zero(peak & kExponent, U8{} + kLastBinade);
    }
    U8 excess{};
    unroll<kQuads>([&](auto quad) PACKMUL_INLINE_LAMBDA {
      Decoder::template prefetch<(first_quad + quad) % kQuadsPerBlock>(block_of(quad));
      const U8 codes = codes_of(quad);
      const U8 indices = Isa::subtract_to_zero(codes & Decoder::kMagnitude, floor);
      const U8 sixteenths = U8(typename Isa::U16(indices) >> (kType.fraction_bits - 1)) & 15;
      excess += Isa::shuffle(Isa::repeat(kExcesses.data()), sixteenths);
      chunk.set_levels(span, quad, part, Decoder::signed_like(codes, decoder.magnitudes[indices]));
    });
    using Sum = typename Isa::template Dot<1, 1>;
    Sum sum;
    sum.template add<0>(Sum::operand(U8{} + 1), I32(excess));
    const I32 exponent = (I32(floor) & 255) / kBinade + 128 - kType.bias();
    const auto unit = F32(exponent << 23 | ((I32(peak) & 255) >= kFirstSpecial));
    chunk.set_scale(span, part, load_vector<F32>(&stored[span].scale, part) * unit,
                    __builtin_convertvector(sum.total(), F32));
  };

  const std::byte* block = weights.lines;
  const int64_t spans = weights.depth / Span;
  for (int64_t span = 0; span < spans; span += kStep / Span) {
#pragma GCC unroll 1
    for (int part = 0; part < Isa::kParts; ++part) {
      unroll<kStep / Span>([&](auto next) PACKMUL_INLINE_LAMBDA {
        round_span(block, Constant<next * kQuads>{}, span + next, part);
      });
    }
    block += kStep / kBlock * Decoder::kBlockBytes;
  }
  return chunk.is_coarse(spans);
}

/// As integers, magnitudes keep their order, and NaN is the greatest.
template <class Isa>
PACKMUL_INLINE typename Isa::U32 peak_of_lanes(const void* floats, int64_t count, int part,
                                               typename Isa::U32 peak) {
  using U32 = typename Isa::U32;
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) {
    peak = greater_of<Isa>(peak, load_vector<U32>(floats, i * Isa::kParts + part) & kMagnitudeMask);
  }
  return peak;
}

/// The nearest integers, as signed bytes number `index` of their lanes.
template <class Isa>
PACKMUL_INLINE typename Isa::U32 as_bytes(typename Isa::F32 values, int index) {
  constexpr float kWhole = 12582912.0F;  // adding 1.5 * 2^23 leaves an integer in the low bits
  return (typename Isa::U32(values + kWhole) & 255) << 8 * index;
}

template <class Isa, int Span>
bool round_floats(const Weights& weights, std::byte* tile, SpanScales* scales) {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  constexpr float kReach = kPairedTop - kPairedZero;
  constexpr uint32_t kSmallest = bits_of(1e-36F);  // the reach over anything less would overflow
  RoundedChunk<Isa, Span> chunk(tile, scales);
  const int64_t spans = weights.depth / Span;
  for (int64_t span = 0; span < spans; ++span) {
    const std::byte* floats = weights.lines + span * Span * kLineBytes;
    for (int part = 0; part < Isa::kParts; ++part) {
      const U32 peak = peak_of_lanes<Isa>(floats, Span, part, U32{});
      const auto amax = F32(greater_of<Isa>(peak, U32{} + kSmallest));
      const F32 inverse = kReach / amax;
      F32 squares{};
      for (int quad = 0; quad < Span / kQuad; ++quad) {
        U32 levels{};
        F32 own{};
        PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
          const F32 level =
              load_vector<F32>(floats + (quad * kQuad + i) * kLineBytes, part) * inverse;
          own = i == 0 ? level * level : Isa::fma(level, level, own);
          levels |= as_bytes<Isa>(level, i);
        }
        squares += own;
        chunk.set_levels(span, quad, part, typename Isa::U8(levels) ^ kPairedFlip<Isa>);
      }
      const auto scale = F32((U32(amax / kReach) & (peak != 0)) | (peak >= kInfinityBits));
      chunk.set_scale(span, part, scale, Span - squares * kShareOfSquare);
    }
  }
  return chunk.is_coarse(spans);
}

template <class Isa>
void keep_leftovers(const Weights& rounded, FloatLine* floats) {
  using F32 = typename Isa::F32;
  using U8 = typename Isa::U8;
  for (int part = 0; part < Isa::kParts; ++part) {
    for (int64_t input = 0; input < rounded.depth; input += kQuad) {
      const F32 scale =
          load_vector<F32>(&rounded.scales[whole_spans(input, rounded.span)].scale, part);
      const U8 levels = load_vector<U8>(rounded.lines + input / kQuad * kLineBytes, part) ^
                        static_cast<uint8_t>(Isa::level_bias(kPairedTop));
      PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
        const F32 level = __builtin_convertvector(byte_of_lanes<Isa>(levels, i) - kPairedZero, F32);
        const F32 left = load_vector<F32>(floats + input + i, part) - level * scale;
        store_vector(floats + input + i, part, left);
      }
    }
  }
}

template <class Isa>
void raise_peaks(const FloatLine* floats, int64_t depth, FloatLine& peaks) {
  for (int part = 0; part < Isa::kParts; ++part) {
    const auto before = load_vector<typename Isa::U32>(&peaks, part);
    store_vector(&peaks, part, peak_of_lanes<Isa>(floats, depth, part, before));
  }
}

template <class Isa>
void round_to_bytes(const FloatLine* floats, int64_t depth, const FloatLine& factors,
                    std::byte* lines) {
  using F32 = typename Isa::F32;
  const F32 top = splat<Isa>(127);
  for (int64_t quad = 0; quad < depth / kQuad; ++quad) {
    PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
      typename Isa::U32 codes{};
      PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
        const F32 scaled =
            load_vector<F32>(floats + quad * kQuad + i, part) * load_vector<F32>(&factors, part);
        codes |= as_bytes<Isa>(greater_of<Isa>(scaled < top ? scaled : top, -top), i);
      }
      store_vector(lines + quad * kLineBytes, part, codes ^ 0x80808080);
    }
  }
}

}  // namespace packmul::detail::cpu
