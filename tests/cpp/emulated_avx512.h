// AVX-512 on a CPU without it, through SIMDe. The instructions that SIMDe 0.7 lacks are written out
// here, as is AMX, from Intel's definitions.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include "format/floats.h"

namespace packmul::emulated {

template <class Result, class From, class To, class Vector, class Convert>
[[gnu::noinline]] Result each_of_16(const Vector& vector, Convert convert) {
  Result result;
  for (int i = 0; i < 16; ++i)
    detail::store<To>(&result, i, convert(detail::load<From>(&vector, i)));
  return result;
}

inline __m512 load_some(uint16_t mask, const float* floats) {
  __m512 result;
  for (int i = 0; i < 16; ++i) detail::store(&result, i, (mask >> i & 1) != 0 ? floats[i] : 0.0F);
  return result;
}

/// What the tile registers of isa/amx.cpp do, by Intel's definition of TDPBSUD.
template <int Span>
struct Tiles {
  template <int Set>
  void multiply(const std::byte* x, int64_t stride, const std::byte* levels) {
    for (int i = 0; i < 16 * 16; ++i) {
      dots[Set][i] = 0;
      for (int k = 0; k < Span; ++k) {
        dots[Set][i] += static_cast<int8_t>(x[i / 16 * stride + k]) *
                        static_cast<uint8_t>(levels[k / 4 * 64 + i % 16 * 4 + k % 4]);
      }
    }
  }

  template <int Set, class To>
  void store(To& to) {
    std::memcpy(static_cast<void*>(&to), dots[Set], sizeof(to));
  }

  int32_t dots[2][16 * 16];
};

inline constexpr auto kSame = [](auto value) { return value; };

}  // namespace packmul::emulated

#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_i32gather_ps
#define _mm512_cvtepu8_epi32(a) emulated::each_of_16<__m512i, uint8_t, int32_t>(a, emulated::kSame)
#define _mm512_cvtepu16_epi32(a) \
  emulated::each_of_16<__m512i, uint16_t, int32_t>(a, emulated::kSame)
#define _mm512_cvtepi32_epi16(a) \
  emulated::each_of_16<__m256i, int32_t, uint16_t>(a, emulated::kSame)
#define _mm512_cvtph_ps(a) emulated::each_of_16<__m512, uint16_t, float>(a, detail::from_f16)
#define _mm512_cvtps_ph(a, to_nearest) \
  emulated::each_of_16<__m256i, float, uint16_t>(a, detail::to_f16)
#define _mm512_i32gather_ps(indices, floats, four) \
  emulated::each_of_16<__m512, int32_t, float>(indices, [=](int32_t i) { return (floats)[i]; })

// Two aliases that SIMDe 0.7 gets wrong or leaves out.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(a, b)
using __mmask64 = simde__mmask64;

// AVX-VNNI is AVX-512's instruction in a shorter encoding.
#define _mm256_dpbusd_avx_epi32(sum, a, b) simde_mm256_dpbusd_epi32(sum, a, b)

using __mmask16 = simde__mmask16;

#undef _mm512_maskz_loadu_ps
#define _mm512_maskz_loadu_ps(mask, floats) emulated::load_some(mask, floats)
