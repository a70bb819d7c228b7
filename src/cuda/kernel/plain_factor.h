// The right factor of `stages`, when it is a plain array.
#pragma once

#include "cuda/kernel/shares.h"

class Factor {
 public:
  using Stage = Slab<kThreads>;
  struct Lasting {};

  INLINE Factor(Thread self, Lasting&, const ProductArguments& product, const uint8_t* array,
                Portion portion)
      : self_(self), copier_(self, product.right, array, portion) {}

  INLINE void start_next(Stage& stage) { copier_.start_next(stage); }
  INLINE void prepare(int) {}

  INLINE Weights part(const Stage& stage, int, int part) const {
    const uint32_t lane = uint32_t(self_.index) % kWarp;
    Weights weights;
    if constexpr (!kAcross) {
      UNROLLED for (int i = 0; i < 2; ++i) {
        const uint32_t row = piece_at(self_.warp * 32 + lane % 16, 2 * part + lane / 16);
        weights.at[i] = load_matrices<false>(shared_address(&stage) + row + i * 16 * kRunBytes);
      }
    } else {
      UNROLLED for (int pair = 0; pair < 2; ++pair) {
        TwoWords outputs[2];
        UNROLLED for (int i = 0; i < 2; ++i) {
          const uint32_t own =
              piece_at(self_.warp / 2 * kStep + lane % 4 * 2 + i, self_.warp % 2 * 4 + lane / 8);
          outputs[i] =
              get<TwoWords>(stage.bytes + own + (part * 16 + pair * 8) * kRunBytes, lane / 4 % 2);
        }
        UNROLLED for (int i = 0; i < 4; ++i) {
          weights(i, pair) =
              __byte_perm(outputs[0].at[i / 2], outputs[1].at[i / 2], i % 2 == 0 ? 0x5410 : 0x7632);
        }
      }
    }
    return weights;
  }

 private:
  Thread self_;
  SlabCopier<kThreads, kAcross, !kAcross> copier_;
};
