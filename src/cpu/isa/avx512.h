// The thin layer for AVX-512 (F and BW), but for `Dot`. portable.cpp says what each member means.
#pragma once

#include "cpu/kernel/all.h"

namespace packmul::detail::cpu {

/// `Tag` gives each file its own copy, compiled for its own target.
template <class Tag>
struct Avx512Base : Vectors<64> {
  static constexpr int kSumRegisters = 24;  // from the count of registers
  // Measured on Skylake, where float tiles of 6 to 14 rows all run within 6% of the peak.
  static constexpr int kFloatRows = 12;
  static constexpr int kMostPackedExactRows = 1;
  // Measured in affine4: on Skylake, where 8 rows beat 4, 6 and 12 by 2%, and with VNNI on Emerald
  // Rapids.
  static constexpr int kFastRows = 8;
  static constexpr int kMostPackedFastRows = 32;

  PACKMUL_INLINE static F32 fma(F32 a, F32 b, F32 c) {
    return F32(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
  }

  PACKMUL_INLINE static I32 load_u8(const void* from) {
    return I32(_mm512_cvtepu8_epi32(load_vector<__m128i>(from)));
  }
  PACKMUL_INLINE static I32 load_u16(const void* from) {
    return I32(_mm512_cvtepu16_epi32(load_vector<__m256i>(from)));
  }
  PACKMUL_INLINE static F32 load_f16(const void* from) {
    return F32(_mm512_cvtph_ps(load_vector<__m256i>(from)));
  }
  PACKMUL_INLINE static void store_u16(void* to, I32 values) {
    store_vector(to, 0, _mm512_cvtepi32_epi16(__m512i(values)));
  }
  PACKMUL_INLINE static void store_f16(void* to, F32 values) {
    store_vector(to, 0, _mm512_cvtps_ph(__m512(values), _MM_FROUND_TO_NEAREST_INT));
  }

  PACKMUL_INLINE static F32 gather(const float* table, I32 indices) {
    return F32(_mm512_i32gather_ps(__m512i(indices), table, sizeof(float)));
  }

  /// From a table of `Size` entries, by the low bits of each index. On Skylake this beats a gather.
  template <int Size = 256>
  PACKMUL_INLINE static F32 pick(const float* table, I32 indices) {
    if constexpr (Size == 32) {
      return F32(_mm512_permutex2var_ps(_mm512_loadu_ps(table), __m512i(indices),
                                        _mm512_loadu_ps(table + 16)));
    } else {
      const __mmask16 later = _mm512_test_epi32_mask(__m512i(indices), _mm512_set1_epi32(Size / 2));
      return F32(_mm512_mask_blend_ps(later, __m512(pick<Size / 2>(table, indices)),
                                      __m512(pick<Size / 2>(table + Size / 2, indices))));
    }
  }

  /// From one that is no longer than a vector.
  PACKMUL_INLINE static F32 pick_among(const float* table, int64_t count, I32 indices) {
    const __m512 entries = _mm512_maskz_loadu_ps(static_cast<__mmask16>((1 << count) - 1), table);
    return F32(_mm512_permutexvar_ps(__m512i(indices), entries));
  }

  PACKMUL_INLINE static bool holds(U8 bytes, uint8_t value) {
    return _mm512_cmpeq_epi8_mask(__m512i(bytes), __m512i(U8{} + value)) != 0;
  }

  PACKMUL_INLINE static U8 subtract_to_zero(U8 a, U8 b) {
    return U8(_mm512_subs_epu8(__m512i(a), __m512i(b)));
  }
  PACKMUL_INLINE static U8 negate_where(U8 signs, U8 bytes) {
    return U8(_mm512_mask_sub_epi8(__m512i(bytes), _mm512_movepi8_mask(__m512i(signs)), __m512i{},
                                   __m512i(bytes)));
  }

  PACKMUL_INLINE static U8 repeat(const uint8_t* bytes) {
    return U8(_mm512_broadcast_i32x4(load_vector<__m128i>(bytes)));
  }
  PACKMUL_INLINE static F32 load_fours(const float* from, int64_t stride) {
    __m512 fours = _mm512_castps128_ps512(load_vector<__m128>(from));
    fours = _mm512_insertf32x4(fours, load_vector<__m128>(from + stride), 1);
    fours = _mm512_insertf32x4(fours, load_vector<__m128>(from + 2 * stride), 2);
    return F32(_mm512_insertf32x4(fours, load_vector<__m128>(from + 3 * stride), 3));
  }
  PACKMUL_INLINE static F32 zip_low(F32 a, F32 b) {
    return F32(_mm512_unpacklo_ps(__m512(a), __m512(b)));
  }
  PACKMUL_INLINE static F32 zip_high(F32 a, F32 b) {
    return F32(_mm512_unpackhi_ps(__m512(a), __m512(b)));
  }

  PACKMUL_INLINE static U8 shuffle(U8 table, U8 indices) {
    return U8(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
  }

  PACKMUL_INLINE static void widen_pair(U16 halves, F32& first, F32& second) {
    const __m512i sorted =
        _mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), __m512i(halves));
    first = F32(_mm512_cvtph_ps(_mm512_castsi512_si256(sorted)));
    second = F32(_mm512_cvtph_ps(_mm512_extracti64x4_epi64(sorted, 1)));
  }

  struct FloatTable {
    PACKMUL_INLINE explicit FloatTable(const Tables& tables)
        : entries(load_vector<F32>(tables.entries)) {}

    // The permute reads only the low four bits of each lane.
    PACKMUL_INLINE void look_up(U8 codes, F32 (&out)[kQuad]) const {
      PACKMUL_UNROLLED for (int i = 0; i < kQuad; ++i) {
        out[i] = F32(_mm512_permutexvar_ps(__m512i(U32(codes) >> 8 * i), __m512(entries)));
      }
    }

    F32 entries;
  };
};

}  // namespace packmul::detail::cpu
