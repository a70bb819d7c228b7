// The thin layer for AVX2, with FMA and F16C, but for `Dot`. portable.cpp says what each member
// means.
#pragma once

#include "cpu/kernel/all.h"

namespace packmul::detail::cpu {

/// `Tag` gives each file its own copy, compiled for its own target.
template <class Tag>
struct Avx2Base : Vectors<32> {
  static constexpr int kFloatRows = 6;
  static constexpr int kFastRows = 4;
  static constexpr int kSumRegisters = 12;
  // Measured on Zen 3, 4096 x 4096 from memory.
  static constexpr int kMostPackedExactRows = 1;
  static constexpr int kMostPackedFastRows = 28;

  PACKMUL_INLINE static __m128i load_128(const void* from) { return load_vector<__m128i>(from); }

  PACKMUL_INLINE static F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

  PACKMUL_INLINE static I32 load_u8(const void* from) {
    return I32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
  }
  PACKMUL_INLINE static I32 load_u16(const void* from) {
    return I32(_mm256_cvtepu16_epi32(load_128(from)));
  }
  PACKMUL_INLINE static F32 load_f16(const void* from) { return _mm256_cvtph_ps(load_128(from)); }
  PACKMUL_INLINE static void store_u16(void* to, I32 values) {
    const auto both = __m256i(values);
    store_vector(to, 0,
                 _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
  }
  PACKMUL_INLINE static void store_f16(void* to, F32 values) {
    store_vector(to, 0, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  PACKMUL_INLINE static F32 gather(const float* table, I32 indices) {
    return _mm256_i32gather_ps(table, __m256i(indices), sizeof(float));
  }

  PACKMUL_INLINE static U8 subtract_to_zero(U8 a, U8 b) {
    return U8(_mm256_subs_epu8(__m256i(a), __m256i(b)));
  }
  PACKMUL_INLINE static U8 negate_where(U8 signs, U8 bytes) {
    return U8(_mm256_sign_epi8(__m256i(bytes), __m256i(signs | 1)));
  }

  PACKMUL_INLINE static U8 repeat(const uint8_t* bytes) {
    return U8(_mm256_broadcastsi128_si256(load_128(bytes)));
  }
  PACKMUL_INLINE static F32 load_fours(const float* from, int64_t stride) {
    return F32(_mm256_set_m128i(load_128(from + stride), load_128(from)));
  }
  PACKMUL_INLINE static F32 zip_low(F32 a, F32 b) { return _mm256_unpacklo_ps(a, b); }
  PACKMUL_INLINE static F32 zip_high(F32 a, F32 b) { return _mm256_unpackhi_ps(a, b); }

  PACKMUL_INLINE static U8 shuffle(U8 table, U8 indices) {
    return U8(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
  }

  PACKMUL_INLINE static void widen_pair(U16 halves, F32& first, F32& second) {
    const __m256i sorted = _mm256_permute4x64_epi64(__m256i(halves), 0xD8);
    first = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    second = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
  }

  // Looks up each byte of the floats separately. Shuffles within 128 bits are several times
  // quicker on AMD than the two permutes and a blend that a vector of floats would take.
  struct FloatTable {
    PACKMUL_INLINE explicit FloatTable(const Tables& tables) {
      PACKMUL_UNROLLED for (int i = 0; i < 4; ++i) bytes[i] = repeat(tables.entry_bytes[i].data());
    }

    PACKMUL_INLINE void look_up(U8 codes, F32 (&out)[kQuad]) const {
      static constexpr uint8_t kByInput[]{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
      const U8 sorted = shuffle(codes, repeat(kByInput));
      __m256i found[4];
      PACKMUL_UNROLLED for (int i = 0; i < 4; ++i) found[i] = __m256i(shuffle(bytes[i], sorted));
      const __m256i low[2]{_mm256_unpacklo_epi8(found[0], found[1]),
                           _mm256_unpackhi_epi8(found[0], found[1])};
      const __m256i high[2]{_mm256_unpacklo_epi8(found[2], found[3]),
                            _mm256_unpackhi_epi8(found[2], found[3])};
      PACKMUL_UNROLLED for (int pair = 0; pair < 2; ++pair) {
        out[2 * pair] = F32(_mm256_unpacklo_epi16(low[pair], high[pair]));
        out[2 * pair + 1] = F32(_mm256_unpackhi_epi16(low[pair], high[pair]));
      }
    }

    U8 bytes[4];
  };
};

}  // namespace packmul::detail::cpu
