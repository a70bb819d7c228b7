// The thin layer for Metal 3.1. cuda/kernel/layer.h says what each name means.
#pragma once

#pragma clang fp contract(off)

#define DEVICE device
#define SHARED threadgroup
#define THREAD thread
#define ARGUMENTS const constant
#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define PACKMUL_CONSTANT static constant constexpr const
#define PACKMUL_TABLE static constant constexpr const

INLINE float float_of(uint32_t word) { return as_type<float>(word); }
INLINE uint32_t word_of(float value) { return as_type<uint32_t>(value); }

INLINE float float_of_half(uint16_t code) { return float(as_type<half>(code)); }

INLINE uint32_t halves_of(float first, float second) {
  return uint32_t(as_type<uint16_t>(half(first))) | uint32_t(as_type<uint16_t>(half(second))) << 16;
}

// By hand, since not every Mac that PyTorch runs on has a bfloat type.
INLINE uint32_t brain_of(float value) {
  const uint32_t word = word_of(value);
  const bool is_nan = (word & 0x7FFFFFFFU) > 0x7F800000U;
  return (is_nan ? word | 0x400000U : word + 0x7FFFU + (word >> 16 & 1)) >> 16;
}

INLINE uint32_t brains_of(float first, float second) {
  return brain_of(first) | brain_of(second) << 16;
}

INLINE uint32_t with_byte(uint32_t base, uint32_t word, int index) {
  return base | (word >> 8 * index & 255);
}

INLINE float multiply_add(float a, float b, float c) { return metal::fma(a, b, c); }

INLINE void wait_for_block() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

struct Words {
  uint32_t at[4];
};

INLINE Words get_words(const DEVICE uint8_t* from) {
  const uint4 words = *reinterpret_cast<const DEVICE uint4*>(from);
  return {{words.x, words.y, words.z, words.w}};
}

INLINE void put_words(DEVICE uint8_t* to, Words words) {
  const uint4 joined = {words.at[0], words.at[1], words.at[2], words.at[3]};
  *reinterpret_cast<DEVICE uint4*>(to) = joined;
}
