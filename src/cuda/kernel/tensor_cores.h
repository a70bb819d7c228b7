// A warp's 16 x 8 matrix product over eight words of inputs, in `kDType`.
//
// With g = lane / 4 and t = lane % 4, a thread holds:
//   of the left factor   word t of lines g and g + 8, then word t + 4 of the same two
//   of the right factor  words t and t + 4 of line g
//   of the sums          columns 2t and 2t + 1 of row g, then of row g + 8
#pragma once

#include "gpu/kernel/arrays.h"

/// Sums are float32. Those of int8 are int32, held in the same bits.
struct Fragment {
  float at[4];
};

INLINE void multiply_fragments(Fragment& sums, Words a, uint32_t b0, uint32_t b1) {
  float* d = sums.at;
  if constexpr (kDType == kFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
  } else if constexpr (kDType == kBFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
  } else {
    uint32_t w[4]{word_of(d[0]), word_of(d[1]), word_of(d[2]), word_of(d[3])};
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
    UNROLLED for (int i = 0; i < 4; ++i) d[i] = float_of(w[i]);
  }
}
