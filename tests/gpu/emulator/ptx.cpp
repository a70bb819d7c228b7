#include "ptx.h"

#include <array>
#include <cstdint>

#include "fibers.h"

namespace ptx {
namespace {

using emulator::cast_bits;

struct Half {
  static constexpr int kPerWord = 2;
  static float get(Word word, int i) { return emulator::from_half(word >> 16 * i); }
  static Word pair(float low, float high) {
    return emulator::to_half(low) | Word{emulator::to_half(high)} << 16;
  }
};

struct Brain {
  static constexpr int kPerWord = 2;
  static float get(Word word, int i) { return cast_bits<float>(word >> 16 * i << 16); }
  static Word pair(float low, float high) {
    return emulator::to_brain(low) | Word{emulator::to_brain(high)} << 16;
  }
};

struct Byte {
  static constexpr int kPerWord = 4;
  static Word get(Word word, int i) {
    return static_cast<Word>(int{static_cast<int8_t>(word >> 8 * i)});
  }
};

template <class Type>
Word multiply_add(Word a, Word b, Word c) {
  const auto one = [&](int i) { return Type::get(a, i) * Type::get(b, i) + Type::get(c, i); };
  return Type::pair(one(0), one(1));
}

template <class Sum>
struct Fragments {
  std::array<Word, 4> a;
  std::array<Word, 2> b;
  std::array<Sum, 4> c;
};

template <class Type, class Sum>
void multiply(void* const* lanes) {
  constexpr int kHalfDepth = 4 * Type::kPerWord;
  Sum a[16][2 * kHalfDepth];
  Sum b[8][2 * kHalfDepth];
  for (int lane = 0; lane < emulator::kWarp; ++lane) {
    const auto& own = *static_cast<Fragments<Sum>*>(lanes[lane]);
    for (int i = 0; i < Type::kPerWord; ++i) {
      const int k = lane % 4 * Type::kPerWord + i;
      for (int r = 0; r < 4; ++r)
        a[lane / 4 + r % 2 * 8][k + r / 2 * kHalfDepth] = Type::get(own.a[r], i);
      for (int r = 0; r < 2; ++r) b[lane / 4][k + r * kHalfDepth] = Type::get(own.b[r], i);
    }
  }
  for (int lane = 0; lane < emulator::kWarp; ++lane) {
    for (int r = 0; r < 4; ++r) {
      Sum& sum = static_cast<Fragments<Sum>*>(lanes[lane])->c[r];
      for (int k = 0; k < 2 * kHalfDepth; ++k)
        sum += a[lane / 4 + r / 2 * 8][k] * b[lane % 4 * 2 + r % 2][k];
    }
  }
}

template <class Type, class Sum>
void join(std::array<Sum*, 4> d, Fragments<Sum> own) {
  emulator::across_warp(multiply<Type, Sum>, &own);
  for (int r = 0; r < 4; ++r) *d[r] = own.c[r];
}

}  // namespace

void cvt_f32_f16(float& d, unsigned short a) { d = Half::get(a, 0); }
void cvt_rn_f16x2_f32(Word& d, float high, float low) { d = Half::pair(low, high); }
void cvt_rn_bf16x2_f32(Word& d, float high, float low) { d = Brain::pair(low, high); }
void fma_rn_f16x2(Word& d, Word a, Word b, Word c) { d = multiply_add<Half>(a, b, c); }
void fma_rn_bf16x2(Word& d, Word a, Word b, Word c) { d = multiply_add<Brain>(a, b, c); }

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define PTX_PRODUCT(name, Type, Sum)                                                         \
  void name(Sum& d0, Sum& d1, Sum& d2, Sum& d3, Word a0, Word a1, Word a2, Word a3, Word b0, \
            Word b1, Sum c0, Sum c1, Sum c2, Sum c3) {                                       \
    join<Type, Sum>({&d0, &d1, &d2, &d3}, {{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}});   \
  }
// NOLINTEND(bugprone-macro-parentheses)

PTX_PRODUCT(mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32, Half, float)
PTX_PRODUCT(mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32, Brain, float)
PTX_PRODUCT(mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32, Byte, Word)

}  // namespace ptx
