// How `stages` multiplies on Hopper: four warps together, in the background, with the tensor cores
// reading the slab themselves. cuda/backend.cpp writes `start_product`, which has a shape in its
// name and an operand for each sum.
#pragma once

#include "cuda/kernel/shares.h"

/// The stage before may still be read in the background.
constexpr int kStagesInUse = 2;

/// Lets the tensor cores see what this thread's finished copies wrote.
INLINE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

/// The PTX manual's matrix descriptor, whose distances count sixteen bytes.
INLINE uint64_t describe_part(const Slab<kRows>& slab, int part) {
  constexpr uint64_t kSwizzled = uint64_t(1) << 62;
  constexpr uint64_t kToNextEightRuns = uint64_t(8 * kRunBytes / 16) << 32;
  constexpr uint32_t kToNextLines = (kLeftAcross ? kStep * kRunBytes / 16 : 1) << 16;
  const uint32_t start = shared_address(&slab) % (1 << 18) / 16;
  return kSwizzled | kToNextEightRuns |
         (kToNextLines + start + part * (kLeftAcross ? kRunBytes : 2));
}

template <int Latest>
INLINE void wait_for_parts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(Latest) : "memory");
}

/// This part and the one before may still be running when it returns.
INLINE void add_part(Thread, Sums& sums, Weights& weights, const Slab<kRows>& slab, int part) {
  // The compiler must not leave any of their arithmetic until after the fence.
  UNROLLED for (int i = 0; i < 8; ++i) asm volatile("" : "+r"(weights.at[i / 4].at[i % 4]));
  asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
  UNROLLED for (int i = 0; i < 2; ++i) {
    start_product(sums.at[i], weights.at[i], describe_part(slab, part));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
  wait_for_parts<2>();
}

INLINE void wait_for_sums(Sums& sums) {
  wait_for_parts<0>();
  // Nor read a sum before this.
  UNROLLED for (int i = 0; i < kRows; ++i) {
    asm volatile("" : "+f"(sums.at[i % 2][i / 8].at[i / 2 % 4]) : : "memory");
  }
}
