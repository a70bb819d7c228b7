// A decoder turns one quad of a block into numbers, for one vector's worth of a panel's rows.
//
//   elements<Quad>(block, out)   four vectors of floats, one for each input: for `exact`
//   levels<Quad>(block)          one vector of bytes from 0 to kTop, less the bias: for `fast`
//
// A decoder with no levels has a kTop of 0.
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

/// FP6 and FP8, through the hardware's float16 conversion.
template <class Isa, int ExponentBits, int FractionBits>
struct MinifloatDecoder : Codes<Isa, 1 + ExponentBits + FractionBits> {
  using U8 = typename Isa::U8;
  using U16 = typename Isa::U16;
  static constexpr int kTop = 0;

  // Shuffles that put two inputs of four rows in the high bytes of 16-bit lanes.
  static constexpr uint8_t kPairs[2][16]{
      {128, 0, 128, 4, 128, 8, 128, 12, 128, 1, 128, 5, 128, 9, 128, 13},
      {128, 2, 128, 6, 128, 10, 128, 14, 128, 3, 128, 7, 128, 11, 128, 15}};

  explicit MinifloatDecoder(const Tables&) {}

  template <int Quad>
  PACKMUL_INLINE void elements(const std::byte* block, typename Isa::F32 (&out)[kQuad]) const {
    constexpr float kGain = power_of_two(15 - Minifloat{ExponentBits, FractionBits}.bias());
    U8 bytes = this->template codes<Quad>(block);
    if constexpr (ExponentBits + FractionBits == 5) bytes = (bytes + 0x60) & 0x9F;  // sign to bit 7
    PACKMUL_UNROLLED for (int pair = 0; pair < 2; ++pair) {
      const auto lanes = U16(Isa::shuffle(bytes, Isa::repeat(kPairs[pair])));
      Isa::widen_pair(as_halves<Isa, ExponentBits, FractionBits>(lanes), out[2 * pair],
                      out[2 * pair + 1]);
    }
    PACKMUL_UNROLLED for (auto& element : out) element *= kGain;
  }
};

/// Any table of 256 entries, looked up in memory.
template <class Isa>
struct LargeTableDecoder : Codes<Isa, 8> {
  static constexpr int kTop = 0;

  explicit LargeTableDecoder(const Tables& tables) : entries_(tables.entries) {}

  template <int Quad>
  PACKMUL_INLINE void elements(const std::byte* block, typename Isa::F32 (&out)[kQuad]) const {
    const auto bytes = this->template codes<Quad>(block);
    PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
      const auto codes = byte_of_lanes<Isa>(bytes, i);
      if constexpr (requires { Isa::pick(entries_, codes); }) {
        out[i] = Isa::pick(entries_, codes);
      } else {
        out[i] = Isa::gather(entries_, codes);
      }
    }
  }

 private:
  const float* entries_;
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
