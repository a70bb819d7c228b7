// Getting stored floats into float32, and results out of it.
#pragma once

#include "cpu/kernel/decoders.h"

namespace packmul::detail::cpu {

/// Vector number `part` of an array of stored scales or activations.
template <class Isa, ScaleType Type>
PACKMUL_INLINE typename Isa::F32 load_floats(const std::byte* array, int64_t part) {
  using F32 = typename Isa::F32;
  if constexpr (Type == ScaleType::kFloat16) {
    return Isa::load_f16(array + part * Isa::kWidth * 2);
  } else if constexpr (Type == ScaleType::kBFloat16) {
    return F32(Isa::load_u16(array + part * Isa::kWidth * 2) << 16);
  } else if constexpr (Type == ScaleType::kE8M0) {
    // The top fraction bit turns code 0 into 2^-127 and code 255 into NaN.
    const auto codes = Isa::load_u8(array + part * Isa::kWidth);
    return F32(codes << 23 | ((((codes + 1) & 254) == 0) & 1 << 22));
  } else if constexpr (Type == ScaleType::kE4M3) {
    const auto codes = Isa::load_u8(array + part * Isa::kWidth);
    const auto magnitude = codes & 127;
    const auto normal = F32((magnitude << 20) + ((127 - kFloat8.bias()) << 23));
    const F32 subnormal = Isa::fma(normal, splat<Isa>(2), splat<Isa>(-kFloat8.smallest_normal()));
    const F32 value = subnormal < normal ? subnormal : normal;
    return F32(typename Isa::I32(value) | (codes & 128) << 24 | (magnitude == kE4M3NaN));
  } else {
    return load_vector<F32>(array, part);
  }
}

template <class Isa>
void widen(const void* from, DType dtype, int64_t count, float* to) {
  const auto* bytes = static_cast<const std::byte*>(from);
  const int64_t vectors = count / Isa::kWidth;
  for (int64_t i = 0; i < vectors; ++i) {
    store_vector(to, i,
                 dtype == DType::kFloat32   ? load_floats<Isa, ScaleType::kFloat32>(bytes, i)
                 : dtype == DType::kFloat16 ? load_floats<Isa, ScaleType::kFloat16>(bytes, i)
                                            : load_floats<Isa, ScaleType::kBFloat16>(bytes, i));
  }
  const int64_t done = vectors * Isa::kWidth;
  if (done < count) read_floats(from, dtype, {done, count - done}, to + done);
}

template <class Isa>
void narrow(const float* from, int64_t count, DType dtype, void* to) {
  using U32 = typename Isa::U32;
  const int64_t vectors = count / Isa::kWidth;
  for (int64_t i = 0; i < vectors; ++i) {
    const auto values = load_vector<typename Isa::F32>(from, i);
    void* halves = static_cast<std::byte*>(to) + i * Isa::kWidth * 2;
    if (dtype == DType::kFloat32) {
      store_vector(to, i, values);
    } else if (dtype == DType::kFloat16) {
      Isa::store_f16(halves, values);
    } else {
      const auto bits = U32(values);
      const U32 rounded = bits + 0x7FFF + (bits >> 16 & 1);
      const auto nan = (bits & kMagnitudeMask) > kInfinityBits;
      Isa::store_u16(halves, typename Isa::I32((nan ? bits | 0x400000 : rounded) >> 16));
    }
  }
  const int64_t done = vectors * Isa::kWidth;
  if (done < count) write_floats(to, dtype, {done, count - done}, from + done);
}

template <class Isa>
void transpose(const float* from, int64_t stride, FloatLine* to) {
  using F32 = typename Isa::F32;
  PACKMUL_UNROLLED for (int quarter = 0; quarter < kLanes / 4; ++quarter) {
    PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
      // Loading does the part of the transposition that would cross 128-bit lanes.
      F32 v[4];
      PACKMUL_UNROLLED for (int i = 0; i < 4; ++i) {
        v[i] = Isa::load_fours(from + (part * Isa::kWidth + i) * stride + quarter * 4, 4 * stride);
      }
      PACKMUL_UNROLLED for (int pass = 0; pass < 2; ++pass) {
        const F32 zipped[4]{Isa::zip_low(v[0], v[2]), Isa::zip_high(v[0], v[2]),
                            Isa::zip_low(v[1], v[3]), Isa::zip_high(v[1], v[3])};
        PACKMUL_UNROLLED for (int i = 0; i < 4; ++i) { v[i] = zipped[i]; }
      }
      PACKMUL_UNROLLED for (int j = 0; j < 4; ++j) {
        store_vector(to + quarter * 4 + j, part, v[j]);
      }
    }
  }
}

}  // namespace packmul::detail::cpu
