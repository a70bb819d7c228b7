// AVX2 with AVX-VNNI, which changes only the `fast` kernels. Its constants are AVX2's, not timed.
#ifdef __x86_64__

#include "cpu/isa/x86.h"

PACKMUL_BEGIN_TARGET("avx2,fma,f16c,avxvnni")

#include "cpu/isa/avx2.h"
#include "cpu/isa/vnni_dot.h"

namespace packmul::detail::cpu {
namespace {

struct AvxVnni : Avx2Base<AvxVnni>, VnniDots<AvxVnni> {
  PACKMUL_INLINE static I32 add_fours(I32 sum, U8 levels, I32 x) {
    return I32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(levels), __m256i(x)));
  }
};

constexpr auto kFast = make_fast_kernels<AvxVnni>();

}  // namespace
}  // namespace packmul::detail::cpu

PACKMUL_END_TARGET

const packmul::detail::cpu::Kernels& packmul::detail::cpu::avx_vnni_kernels() {
  static const Kernels kernels = [] {
    Kernels changed = avx2_kernels();
    changed.isa = "avx_vnni";
    changed.fast = kFast;
    return changed;
  }();
  return kernels;
}

#endif
