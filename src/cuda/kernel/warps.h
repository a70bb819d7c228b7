// How `stages` multiplies on any tensor cores: each warp by itself, from registers.
#pragma once

#include "cuda/kernel/shares.h"

constexpr int kStagesInUse = 1;

INLINE void publish_copies() {}

INLINE void add_part(Thread self, Sums& sums, const Weights& weights, const Slab<kRows>& slab,
                     int part) {
  const uint32_t lane = uint32_t(self.index) % kWarp;
  UNROLLED for (int eight = 0; eight < kRows / 8; eight += 2) {
    const uint32_t row = kLeftAcross ? piece_at(lane % 16, eight % 8 + lane / 16) +
                                           (eight / 8 * kStep + part * 16) * kRunBytes
                                     : piece_at(lane / 16 * 8 + lane % 8, 2 * part + lane / 8 % 2) +
                                           eight * 8 * kRunBytes;
    const Words inputs = load_matrices<kLeftAcross>(shared_address(&slab) + row);
    UNROLLED for (int i = 0; i < 4; ++i) {
      multiply_fragments(sums.at[i % 2][eight + i / 2], weights.at[i % 2], inputs.at[i / 2 * 2],
                         inputs.at[i / 2 * 2 + 1]);
    }
  }
}

INLINE void wait_for_sums(Sums&) {}
