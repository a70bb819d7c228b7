// AVX2 without VNNI.
#ifdef __x86_64__

#include "cpu/isa/x86.h"

PACKMUL_BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/isa/avx2.h"
#include "cpu/isa/chained_dot.h"

namespace packmul::detail::cpu {
namespace {

struct Avx2 : Avx2Base<Avx2>, ChainedDots<Avx2> {
  static constexpr std::string_view kName = "avx2";

  using Signs = U8;
  PACKMUL_INLINE static Signs signs(U8 bytes) { return bytes; }
  PACKMUL_INLINE static U8 magnitudes(U8 bytes) { return U8(_mm256_abs_epi8(__m256i(bytes))); }
  PACKMUL_INLINE static I32 with_signs(I32 x, Signs of) {
    return I32(_mm256_sign_epi8(__m256i(x), __m256i(of)));
  }
  PACKMUL_INLINE static I16 multiply_pairs(U8 levels, I32 x) {
    return I16(_mm256_maddubs_epi16(__m256i(levels), __m256i(x)));
  }
  PACKMUL_INLINE static I32 add_pairs(I16 pairs) {
    return I32(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
  }
};

constexpr Kernels kKernels = make_kernels<Avx2>();

}  // namespace
}  // namespace packmul::detail::cpu

PACKMUL_END_TARGET

const packmul::detail::cpu::Kernels& packmul::detail::cpu::avx2_kernels() { return kKernels; }

#endif
