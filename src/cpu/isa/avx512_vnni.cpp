// AVX-512 with VNNI, which changes only the `fast` kernels.
#ifdef __x86_64__

#include "cpu/isa/x86.h"

PACKMUL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")

#include "cpu/isa/avx512.h"

namespace packmul::detail::cpu {
namespace {

struct Avx512Vnni : Avx512Base<Avx512Vnni> {
  static constexpr int level_bias(int /*top*/) { return 0; }
  static constexpr int widest_top_like(int /*top*/) { return 255; }

  template <int Top, int Steps>
  struct Dot {
    using Operand = U8;
    PACKMUL_INLINE static Operand operand(U8 levels) { return levels; }

    template <int Step>
    PACKMUL_INLINE void add(Operand levels, I32 x) {
      sum = I32(_mm512_dpbusd_epi32(__m512i(Step == 0 ? I32{} : sum), __m512i(levels), __m512i(x)));
    }

    PACKMUL_INLINE I32 total() const { return sum; }

    I32 sum;
  };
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
