// A decoder turns one quad of a block into numbers, for one vector's worth of a panel's rows.
//
//   elements<Quad>(block, out)   four vectors of floats, one for each input: for `exact`
//   levels<Quad>(block)          one vector of bytes from 0 to kTop, less the bias: for `fast`
//
// A decoder with no fixed levels has a kTop of 0.
#pragma once

#include "cpu/kernel/vectors.h"

namespace packmul::detail::cpu {

// How far ahead packed codes are fetched. Measured on Zen 3 and Skylake, one row from memory.
inline constexpr int kPrefetchBytes = 3072;

template <class Isa, int Bits>
struct Codes {
  using F32 = typename Isa::F32;
  using U8 = typename Isa::U8;
  static constexpr int kBlockBytes = Bits * kLineBytes;
  static constexpr int kPlanes = std::popcount(unsigned{Bits});

  /// Fetches a quad's share of the lines ahead. Evenly spaced, more of them arrive in time.
  template <int Quad>
  PACKMUL_INLINE static void prefetch(const std::byte* block) {
    constexpr int kLine = Quad * Bits / kQuadsPerBlock;
    if constexpr ((Quad + 1) * Bits / kQuadsPerBlock > kLine) {
      __builtin_prefetch(block + kPrefetchBytes + kLine * kLineBytes);
    }
  }

  /// The quad's codes, one in each byte.
  template <int Quad>
  PACKMUL_INLINE static U8 codes(const std::byte* block) {
    U8 bytes{};
    unroll<4>([&](auto power) PACKMUL_INLINE_LAMBDA {
      using P = Plane<Bits, 1 << power>;
      if constexpr (P::kPresent) {
        constexpr int kUp = P::kLowBit - P::shift(Quad);
        auto line = load_vector<typename Isa::U16>(block + P::line(Quad) * kLineBytes);
        if constexpr (kUp >= 0) {
          line <<= kUp;
        } else {
          line >>= -kUp;
        }
        bytes |= U8(line) & static_cast<uint8_t>(P::kMask << P::kLowBit);
      }
    });
    return bytes;
  }
};

/// Byte `index` of each 32-bit lane.
template <class Isa>
PACKMUL_INLINE typename Isa::I32 byte_of_lanes(typename Isa::U8 bytes, int index) {
  return typename Isa::I32(typename Isa::U32(bytes) >> 8 * index & 255);
}

/// Unsigned integers, which is also how signed ones are held.
template <class Isa, int Bits>
struct IntegerDecoder : Codes<Isa, Bits> {
  using F32 = typename Isa::F32;
  static constexpr int kTop = (1 << Bits) - 1;

  explicit IntegerDecoder(const Tables& tables) : zero_(tables.zero) {}

  template <int Quad>
  PACKMUL_INLINE void elements(const std::byte* block, F32 (&out)[kQuad]) const {
    const auto bytes = this->template codes<Quad>(block);
    PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
      out[i] = __builtin_convertvector(byte_of_lanes<Isa>(bytes, i) - zero_, F32);
    }
  }

  template <int Quad>
  PACKMUL_INLINE typename Isa::U8 levels(const std::byte* block) const {
    return this->template codes<Quad>(block) ^ static_cast<uint8_t>(Isa::level_bias(kTop));
  }

 private:
  int zero_;
};

/// Any table of 16 entries, looked up in registers.
template <class Isa, int Top>
struct TableDecoder : Codes<Isa, 4> {
  using U8 = typename Isa::U8;
  static constexpr int kTop = Top;

  PACKMUL_INLINE explicit TableDecoder(const Tables& tables)
      : entries_(tables),
        levels_(Isa::repeat(tables.levels.data()) ^ static_cast<uint8_t>(Isa::level_bias(kTop))) {}

  template <int Quad>
  PACKMUL_INLINE void elements(const std::byte* block, typename Isa::F32 (&out)[kQuad]) const {
    entries_.look_up(this->template codes<Quad>(block), out);
  }

  template <int Quad>
  PACKMUL_INLINE U8 levels(const std::byte* block) const {
    return Isa::shuffle(levels_, this->template codes<Quad>(block));
  }

 private:
  typename Isa::FloatTable entries_;
  U8 levels_;
};

/// Minifloats, with sign on top, in the high bytes of 16-bit lanes, become float16s that are
/// 2^(15 - bias) times too small. Subnormals need no care, as they stay subnormal.
template <class Isa, int ExponentBits, int FractionBits>
PACKMUL_INLINE typename Isa::U16 as_halves(typename Isa::U16 lanes) {
  using U16 = typename Isa::U16;
  if constexpr (FractionBits == 3) lanes = U16(typename Isa::I16(lanes) >> 1) & 0xBFFF;
  // E4M3's NaN is the one magnitude that carries when incremented, into the top exponent bit.
  if constexpr (ExponentBits == 4) lanes |= (lanes + 0x80) & 0x4000;
  return lanes;
}

/// The first 32 or 64 of `Tables::levels`, with some bits flipped, looked up in registers.
template <class Isa, int Size>
class LevelTable {
 public:
  using U8 = typename Isa::U8;

  PACKMUL_INLINE LevelTable(const Tables& tables, uint8_t flipped) {
    PACKMUL_UNROLLED for (int i = 0; i < Size / 16; ++i) {
      sixteens_[i] = Isa::repeat(tables.levels.data() + 16 * i) ^ flipped;
    }
  }

  PACKMUL_INLINE U8 operator[](U8 indices) const {
    if constexpr (requires { Isa::look_up(sixteens_, indices); }) {
      return Isa::look_up(sixteens_, indices);
    }
    // An index that has gone below zero finds zero, so each sixteen undoes the one before it.
    U8 found = Isa::shuffle(sixteens_[0], indices);
    PACKMUL_UNROLLED for (int i = 1; i < Size / 16; ++i) {
      indices -= 16;
      found ^= Isa::shuffle(sixteens_[i] ^ sixteens_[i - 1], indices);
    }
    return found;
  }

 private:
  U8 sixteens_[Size / 16];
};

/// Flipping these bits of a signed byte makes it a paired level. That commutes with negation.
template <class Isa>
inline constexpr auto kPairedFlip = static_cast<uint8_t>(kPairedZero - Isa::level_bias(kPairedTop));

/// FP6 and FP8. Their elements come through the hardware's float16 conversion. Only E2M3 is narrow
/// enough for fixed levels; rounded.h has the others'.
template <class Isa, int ExponentBits, int FractionBits>
struct MinifloatDecoder : Codes<Isa, 1 + ExponentBits + FractionBits> {
  using U8 = typename Isa::U8;
  using U16 = typename Isa::U16;
  static constexpr Minifloat kType{ExponentBits, FractionBits};
  static constexpr int kTop = ExponentBits == 2 ? kE2M3Zero + 60 : 0;
  static constexpr auto kSign = static_cast<uint8_t>(kType.sign_bit());
  static constexpr uint8_t kMagnitude = kSign - 1;

  // Shuffles that put two inputs of four rows in the high bytes of 16-bit lanes.
  static constexpr uint8_t kPairs[2][16]{
      {128, 0, 128, 4, 128, 8, 128, 12, 128, 1, 128, 5, 128, 9, 128, 13},
      {128, 2, 128, 6, 128, 10, 128, 14, 128, 3, 128, 7, 128, 11, 128, 15}};

  PACKMUL_INLINE explicit MinifloatDecoder(const Tables& tables)
      : magnitudes(tables, kTop > 0 ? 0 : kPairedFlip<Isa>) {}

  template <int Quad>
  PACKMUL_INLINE void elements(const std::byte* block, typename Isa::F32 (&out)[kQuad]) const {
    constexpr float kGain = power_of_two(15 - kType.bias());
    U8 bytes = this->template codes<Quad>(block);
    if constexpr (ExponentBits + FractionBits == 5) bytes = (bytes + 0x60) & 0x9F;  // sign to bit 7
    PACKMUL_UNROLLED for (int pair = 0; pair < 2; ++pair) {
      const auto lanes = U16(Isa::shuffle(bytes, Isa::repeat(kPairs[pair])));
      Isa::widen_pair(as_halves<Isa, ExponentBits, FractionBits>(lanes), out[2 * pair],
                      out[2 * pair + 1]);
    }
    PACKMUL_UNROLLED for (auto& element : out) element *= kGain;
  }

  template <int Quad>
  PACKMUL_INLINE U8 levels(const std::byte* block) const {
    const U8 bytes = this->template codes<Quad>(block);
    return signed_like(bytes, magnitudes[bytes & kMagnitude]) + kE2M3Zero;
  }

  PACKMUL_INLINE static U8 signed_like(U8 codes, U8 levels) {
    return Isa::negate_where(kSign == 128 ? codes : U8(U16(codes) << 2), levels);
  }

  LevelTable<Isa, (8 << FractionBits) / (ExponentBits == 2 ? 2 : 1)> magnitudes;
};

/// From a table of 256 entries, for the code at every `Stride`th byte.
template <class Isa, int Stride>
PACKMUL_INLINE typename Isa::F32 entries_at(const float* table, const std::byte* codes) {
  // On Zen 3, a load for each lane takes two thirds of the time of a gather.
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) PACKMUL_INLINE_LAMBDA {
    return typename Isa::F32{table[load<uint8_t>(codes, Lane * Stride)]...};
  }(std::make_integer_sequence<int, Isa::kWidth>());
}

/// Whether `Isa::pick` does that in registers.
template <class Isa>
concept Picks = requires(const float* table, typename Isa::I32 codes) { Isa::pick(table, codes); };

/// Any table of 256 entries.
template <class Isa>
struct LargeTableDecoder : Codes<Isa, 8> {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;
  using U32 = typename Isa::U32;
  using U8 = typename Isa::U8;
  static constexpr int kTop = 0;

  explicit LargeTableDecoder(const Tables& tables)
      : entries_(tables.entries), mirrored_(tables.mirrored) {}

  template <int Quad>
  PACKMUL_INLINE void elements(const std::byte* block, F32 (&out)[kQuad]) const {
    if constexpr (Picks<Isa>) {
      const U8 bytes = this->template codes<Quad>(block);
      if (mirrored_ && !Isa::holds(bytes, 255)) [[likely]] {  // then half of the table will do
        const auto lower = U32(bytes > 127 ? 254 - bytes : bytes);
        PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
          const auto entries = U32(Isa::template pick<128>(entries_, I32(lower >> 8 * i)));
          out[i] = F32(entries ^ (U32(bytes) << (24 - 8 * i) & ~kMagnitudeMask));
        }
        return;
      }
      PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
        out[i] = Isa::pick(entries_, I32(U32(bytes) >> 8 * i));
      }
    } else {
      PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
        out[i] = entries_at<Isa, kQuad>(entries_, block + Quad * kLineBytes + i);
      }
    }
  }

 private:
  const float* entries_;
  bool mirrored_;
};

/// A tile of levels that another decoder has expanded.
template <class Isa, int Top>
struct LevelTile {
  static constexpr int kTop = Top;
  static constexpr int kBlockBytes = kQuadsPerBlock * kLineBytes;

  explicit LevelTile(const Tables&) {}

  template <int Quad>
  static void prefetch(const std::byte*) {}

  template <int Quad>
  PACKMUL_INLINE typename Isa::U8 levels(const std::byte* block) const {
    return load_vector<typename Isa::U8>(block + Quad * kLineBytes);
  }
};

}  // namespace packmul::detail::cpu
