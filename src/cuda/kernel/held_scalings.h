// The scales and offsets of a step of `stages`, worked out once for the block, a step ahead.
#pragma once

#include "cuda/kernel/pairs.h"
#include "cuda/kernel/slabs.h"
#include "gpu/kernel/fours.h"

// The piece of the held matrix that a step takes.
constexpr int kHeldRows = kAcross ? kStep : kThreads;
constexpr int kHeldColumns = kAcross ? kThreads : kStep;
constexpr int kHeldSpans = kHeldColumns / kSpan;

/// Where all of a weight's numbers are exact in `kDType`, it is made two at a time. It still
/// rounds only once.
constexpr bool kStaysNarrow =
    !kAcross && kCodesFitFraction && kUnit == 1 && kSuperBits == 0 && !kHasTensorScale &&
    kScaleType == (kDType == kFloat16 ? ScaleType::kFloat16 : ScaleType::kBFloat16) &&
    (kOffset != Offset::kZeroPoint || (kZero == 0 && kOffsetBits <= kFractionBits));

/// For even and odd steps: float32, or else pairs.
struct HeldScalings {
  alignas(16) uint32_t scales[2][kHeldSpans][kHeldRows];
  alignas(16) uint32_t offsets[kHasOffset ? 2 : 1][kHeldSpans][kHeldRows];
};

/// Each of the first threads finds those of four rows in one span.
class ScalingsFinder {
 public:
  INLINE ScalingsFinder(Thread self, Weight weight, Portion portion)
      : index_(self.index),
        weight_(weight),
        matrix_(portion.matrix),
        row_(int(kAcross ? portion.input : portion.line) + index_ % kFours * 4),
        column_(int(kAcross ? portion.line : portion.input) + index_ / kFours * kSpan),
        first_fields_(find_fields(0)) {
    if (!finds()) return;
    load(0);
    ROLLED for (int step = 1; step <= kStepsAhead; ++step) ask_for(step);
  }

  /// Writes a step's, which no thread may be reading, and starts on the next.
  INLINE void put(HeldScalings& held, int step) {
    if (!finds()) return;
    Words scales;
    Words offsets;
    UNROLLED for (int i = 0; i < 4; ++i) {
      const StoredScaling stored = stored_scaling(weight_, loaded_, column_at(step), i);
      if constexpr (kStaysNarrow) {
        scales.at[i] = twice(stored.scale);
        offsets.at[i] = kOffset == Offset::kFloat ? twice(stored.offset) : origin_at(stored.offset);
      } else {
        const Scaling scaling = decode_scaling(weight_, stored);
        scales.at[i] = word_of(scaling.scale * kUnit);
        offsets.at[i] = word_of(scaling.offset);
      }
    }
    put_words(held.scales[step & 1][index_ / kFours] + index_ % kFours * 4, scales);
    if (kHasOffset)
      put_words(held.offsets[step & 1][index_ / kFours] + index_ % kFours * 4, offsets);
    load(step + 1);
    ask_for(step + 1 + kStepsAhead);
  }

 private:
  static constexpr int kFours = kHeldRows / 4;
  static constexpr int kStepsAhead = 5;

  INLINE bool finds() const { return index_ < uint32_t(kFours * kHeldSpans); }
  INLINE int column_at(int step) const { return column_ + (kAcross ? 0 : step * kStep); }
  INLINE FourFields fields_at(int step) const {
    return kAcross ? find_fields(step) : first_fields_;
  }

  /// The last rows stand in for any beyond them.
  INLINE FourFields find_fields(int step) const {
    const int row = min(row_ + step * kStep, int(weight_.shape->rows) - 4);
    return find_four_fields(weight_, find_whole(*weight_.shape, matrix_, row));
  }

  INLINE void load(int step) {
    loaded_ = load_four_scalings(weight_, fields_at(step), column_at(step));
  }

  INLINE void ask_for(int step) const {
    const FourFields places = find_four_scalings(weight_, fields_at(step), column_at(step));
    prefetch(places.scales);
    if (kOffsetBits > 0) prefetch(places.offsets);
    if (kSuperBits > 0) prefetch(places.super_scales);
    if (kOffset == Offset::kCoded) prefetch(places.super_offsets);
  }

  uint32_t index_;
  Weight weight_;
  int64_t matrix_;
  int row_;
  int column_;
  FourFields first_fields_;
  LoadedScalings loaded_{};
};
