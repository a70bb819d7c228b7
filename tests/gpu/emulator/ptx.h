// The PTX instructions that kernels use, as the PTX manual defines them. A name is the
// instruction's with underscores, and the operands are in its order: build.py turns `asm` into
// these calls.
#pragma once

namespace ptx {

using Word = unsigned;

void cvt_f32_f16(float& d, unsigned short a);
void cvt_rn_f16x2_f32(Word& d, float high, float low);
void cvt_rn_bf16x2_f32(Word& d, float high, float low);
void fma_rn_f16x2(Word& d, Word a, Word b, Word c);
void fma_rn_bf16x2(Word& d, Word a, Word b, Word c);

/// It reads the byte, so that an address outside a buffer is caught.
inline void prefetch_global_L2(const unsigned char* address) {
  static_cast<void>(*static_cast<const volatile unsigned char*>(address));
}

template <class Sum>
using Product = void(Sum& d0, Sum& d1, Sum& d2, Sum& d3, Word a0, Word a1, Word a2, Word a3,
                     Word b0, Word b1, Sum c0, Sum c1, Sum c2, Sum c3);

Product<float> mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32;
Product<float> mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32;
Product<Word> mma_sync_aligned_m16n8k32_row_col_s32_s8_s8_s32;

// The rest are in staging.cpp.

void start_copy(Word to, const unsigned char* sixteen_bytes);

/// Inline, so that the sanitizer sees the read.
inline void cp_async_cg_shared_global(Word to, const unsigned char* from, int size, Word read) {
  unsigned char bytes[16] = {};
  if (size != 16 || (read > 0 && reinterpret_cast<unsigned long>(from) % 16 != 0)) __builtin_trap();
  for (Word i = 0; i < read; ++i) bytes[i] = from[i];
  start_copy(to, bytes);
}

void cp_async_commit_group();
void cp_async_wait_group(int latest);
inline void fence_proxy_async_shared_cta() {}

void ldmatrix_sync_aligned_m8n8_x4_shared_b16(Word& d0, Word& d1, Word& d2, Word& d3, Word row);
void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(Word& d0, Word& d1, Word& d2, Word& d3,
                                                    Word row);

struct Sums {
  int count;
  float* at[128];
};

using GroupProduct = void(const Sums& d, Word a0, Word a1, Word a2, Word a3, unsigned long long b,
                          int scale_d, int scale_a, int scale_b, int transpose_b);

GroupProduct wgmma_mma_async_f32_f16_f16;
GroupProduct wgmma_mma_async_f32_bf16_bf16;
inline void wgmma_fence_sync_aligned() {}
void wgmma_commit_group_sync_aligned();
void wgmma_wait_group_sync_aligned(int latest);

}  // namespace ptx
