// AVX-512 without VNNI.
#ifdef __x86_64__

#include "cpu/isa/x86.h"

PACKMUL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl")

#include "cpu/isa/avx512.h"
#include "cpu/isa/chained_dot.h"

namespace packmul::detail::cpu {
namespace {

struct Avx512 : Avx512Base<Avx512>, ChainedDots<Avx512> {
  static constexpr std::string_view kName = "avx512";

  using Signs = __mmask64;
  PACKMUL_INLINE static Signs signs(U8 bytes) { return _mm512_movepi8_mask(__m512i(bytes)); }
  PACKMUL_INLINE static U8 magnitudes(U8 bytes) { return U8(_mm512_abs_epi8(__m512i(bytes))); }
  PACKMUL_INLINE static I32 with_signs(I32 x, Signs negative) {
    return I32(_mm512_mask_sub_epi8(__m512i(x), negative, __m512i{}, __m512i(x)));
  }
  PACKMUL_INLINE static I16 multiply_pairs(U8 levels, I32 x) {
    return I16(_mm512_maddubs_epi16(__m512i(levels), __m512i(x)));
  }
  PACKMUL_INLINE static I32 add_pairs(I16 pairs) {
    return I32(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
  }
};

constexpr Kernels kKernels = make_kernels<Avx512>();

}  // namespace
}  // namespace packmul::detail::cpu

PACKMUL_END_TARGET

const packmul::detail::cpu::Kernels& packmul::detail::cpu::avx512_kernels() { return kKernels; }

#endif
