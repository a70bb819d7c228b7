// AVX-512 with VNNI, which changes only the `fast` kernels.
#ifdef __x86_64__

#include "cpu/isa/x86.h"

PACKMUL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")

#include "cpu/isa/avx512.h"
#include "cpu/isa/vnni_dot.h"

namespace packmul::detail::cpu {
namespace {

struct Avx512Vnni : Avx512Base<Avx512Vnni>, VnniDots<Avx512Vnni> {
  PACKMUL_INLINE static I32 add_fours(I32 sum, U8 levels, I32 x) {
    return I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(levels), __m512i(x)));
  }
};

constexpr auto kFast = make_fast_kernels<Avx512Vnni>();

}  // namespace
}  // namespace packmul::detail::cpu

PACKMUL_END_TARGET

const packmul::detail::cpu::Kernels& packmul::detail::cpu::avx512_vnni_kernels() {
  static const Kernels kernels = [] {
    Kernels changed = avx512_kernels();
    changed.isa = "avx512_vnni";
    changed.fast = kFast;
    return changed;
  }();
  return kernels;
}

#endif
