// `Dot` for x86 without VNNI.
//
// `maddubs` adds two products of an unsigned and a signed byte into 16 bits. Small levels leave
// room to add a chain of those before widening. Full bytes would saturate unless the activations
// are paired, so they are made signed, and their sign moves to the activation.
#pragma once

#include "cpu/kernel/vectors.h"

namespace packmul::detail::cpu {

template <class Isa>
struct ChainedDots {
  static constexpr int chain_length(int top) {
    return static_cast<int>(std::bit_floor(std::clamp(32767U / (2 * top * 127), 1U, 16U)));
  }
  static constexpr int level_bias(int top) { return top > kPairedTop ? 128 : 0; }
  static constexpr int widest_top_like(int top) {
    return top > kPairedTop ? 255 : 128 / chain_length(top);
  }

  template <int Top, int Steps>
  struct Dot {
    using U8 = typename Isa::U8;
    using I32 = typename Isa::I32;
    static constexpr int kChain = std::min(chain_length(Top), Steps);
    static constexpr bool kSigned = level_bias(Top) != 0;

    struct Operand {
      U8 magnitudes;
      typename Isa::Signs signs;
    };

    PACKMUL_INLINE static Operand operand(U8 levels) {
      if constexpr (kSigned) return {Isa::magnitudes(levels), Isa::signs(levels)};
      return {levels, typename Isa::Signs{}};
    }

    template <int Step>
    PACKMUL_INLINE void add(const Operand& levels, I32 x) {
      if constexpr (kSigned) x = Isa::with_signs(x, levels.signs);
      const auto pairs = Isa::multiply_pairs(levels.magnitudes, x);
      chain = Step % kChain == 0 ? pairs : chain + pairs;
      if constexpr ((Step + 1) % kChain != 0) {
        PACKMUL_KEEP_IN_REGISTER(chain);
      } else {
        sum = Step < kChain ? Isa::add_pairs(chain) : sum + Isa::add_pairs(chain);
        PACKMUL_KEEP_IN_REGISTER(sum);
      }
    }

    PACKMUL_INLINE I32 total() const { return sum; }

    typename Isa::I16 chain;
    I32 sum;
  };
};

}  // namespace packmul::detail::cpu
