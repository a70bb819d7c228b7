// `Dot` for x86 with VNNI, whose `add_fours` takes unsigned levels of any size.
#pragma once

#include "cpu/kernel/vectors.h"

namespace packmul::detail::cpu {

template <class Isa>
struct VnniDots {
  static constexpr int level_bias(int /*top*/) { return 0; }
  static constexpr int widest_top_like(int /*top*/) { return 255; }

  template <int Top, int Steps>
  struct Dot {
    using Operand = typename Isa::U8;
    using I32 = typename Isa::I32;

    PACKMUL_INLINE static Operand operand(Operand levels) { return levels; }

    template <int Step>
    PACKMUL_INLINE void add(Operand levels, I32 x) {
      sum = Isa::add_fours(Step == 0 ? I32{} : sum, levels, x);
    }

    PACKMUL_INLINE I32 total() const { return sum; }

    I32 sum;
  };
};

}  // namespace packmul::detail::cpu
