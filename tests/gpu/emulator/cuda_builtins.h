// What NVRTC predefines, as far as the kernels use it.
#pragma once

#include "fibers.h"
#include "ptx.h"

#define __global__
#define __device__
#define __grid_constant__
#define __align__(bytes)
#define __launch_bounds__(threads, blocks)
#define __builtin_assume(fact) ((fact) ? void() : __builtin_trap())
#define __forceinline__ inline

struct EmulatedIndex {
  unsigned x;
};

#define blockIdx (EmulatedIndex{emulator::position().block})
#define threadIdx (EmulatedIndex{emulator::position().thread})

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern "C" {
float fmaf(float, float, float) noexcept;
float fabsf(float) noexcept;
float rintf(float) noexcept;
float truncf(float) noexcept;
float ceilf(float) noexcept;
float floorf(float) noexcept;
double log2(double) noexcept;
double exp2(double) noexcept;
}

template <class Number>
inline Number min(Number a, Number b) {
  return a < b ? a : b;
}

inline unsigned long __cvta_generic_to_shared(const void* pointer) {
  return emulator::shared_address(pointer);
}

inline float __uint_as_float(unsigned word) { return emulator::cast_bits<float>(word); }
inline unsigned __float_as_uint(float value) { return emulator::cast_bits<unsigned>(value); }

// A macro, since clang has a built-in of this name when it checks the kernels for a GPU.
#define __syncthreads emulator::barrier

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}

/// Only the mask of the whole warp is emulated.
inline int __shfl_xor_sync(unsigned mask, int value, int distance) {
  struct Swap {
    int given, distance, taken;
  } own{value, distance, 0};
  if (mask != ~0U) __builtin_trap();
  emulator::across_warp(
      [](void* const* lanes) {
        for (int i = 0; i < emulator::kWarp; ++i) {
          Swap& swap = *static_cast<Swap*>(lanes[i]);
          swap.taken = static_cast<Swap*>(lanes[i ^ swap.distance])->given;
        }
      },
      &own);
  return own.taken;
}

inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  for (int distance = 1; distance < emulator::kWarp; distance *= 2) {
    const unsigned other = __shfl_xor_sync(mask, static_cast<int>(value), distance);
    value = other > value ? other : value;
  }
  return value;
}

inline void atomicMax(unsigned* address, unsigned value) {
  if (value > *address) *address = value;
}
