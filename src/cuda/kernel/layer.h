// The thin layer for CUDA: all that the kernels in gpu/kernel/ use beyond plain C++.
// NVRTC is told that every function is a device function, and it has no headers.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

// What a pointer or reference leads to: the GPU's memory, a block's, a thread's, or the arguments.
#define DEVICE
#define SHARED
#define THREAD
#define ARGUMENTS const
#define INLINE __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define PACKMUL_CONSTANT constexpr
#define PACKMUL_TABLE __device__ const

INLINE float float_of(uint32_t word) { return __uint_as_float(word); }
INLINE uint32_t word_of(float value) { return __float_as_uint(value); }

INLINE float float_of_half(uint16_t code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
  return value;
}

/// Two float16s, rounded to nearest, with the first in the low bits.
INLINE uint32_t halves_of(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

/// The same in bfloat16.
INLINE uint32_t brains_of(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

/// `base`, whose low byte is zero, with byte `index` of `word` in its place.
INLINE uint32_t with_byte(uint32_t base, uint32_t word, int index) {
  return __byte_perm(base, word, 0x3214 + index);  // only the second could be an immediate
}

/// With one rounding. Nothing else is fused.
INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

/// A barrier, after which each thread sees what the others wrote to the block's memory.
INLINE void wait_for_block() { __syncthreads(); }

/// Sixteen bytes, moved at once to or from an address that is a multiple of 16.
struct alignas(16) Words {
  uint32_t at[4];
};

INLINE Words get_words(const void* from) {
  const uint4 words = *static_cast<const uint4*>(from);
  return {{words.x, words.y, words.z, words.w}};
}

INLINE void put_words(void* to, Words words) {
  *static_cast<uint4*>(to) = {words.at[0], words.at[1], words.at[2], words.at[3]};
}
