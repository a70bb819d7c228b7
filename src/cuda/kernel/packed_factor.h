// The right factor of `stages`, when it is packed in whole panels.
//
// Codes are copied to a block's memory as they are, and decoded in the registers that tensor cores
// read. Scales and offsets are worked out once for the block, a step ahead.
#pragma once

#include "cuda/kernel/pairs.h"
#include "cuda/kernel/shares.h"
#include "gpu/kernel/fours.h"

// The piece of the held matrix that a step takes.
constexpr int kHeldRows = kAcross ? kStep : kThreads;
constexpr int kHeldColumns = kAcross ? kThreads : kStep;
constexpr int kHeldLines = kHeldColumns / kBlock * kBits;
constexpr int kHeldSpans = kHeldColumns / kSpan;

/// Where all of a weight's numbers are exact in `kDType`, it is made two at a time. It still
/// rounds only once.
constexpr bool kStaysNarrow =
    !kAcross && kCodesFitFraction && kUnit == 1 && kSuperBits == 0 && !kHasTensorScale &&
    kScaleType == (kDType == kFloat16 ? ScaleType::kFloat16 : ScaleType::kBFloat16) &&
    (kOffset != Offset::kZeroPoint || (kZero == 0 && kOffsetBits <= kFractionBits));

class Factor {
 public:
  /// The panels' lines side by side, with a gap that spreads them over the banks.
  struct Stage {
    alignas(16) uint32_t codes[kHeldLines][kHeldRows + kLanes];
  };

  /// For even and odd steps: float32, or else pairs.
  struct Lasting {
    alignas(16) uint32_t scales[2][kHeldSpans][kHeldRows];
    alignas(16) uint32_t offsets[kHasOffset ? 2 : 1][kHeldSpans][kHeldRows];
    Table table;
  };

  INLINE Factor(Thread self, Lasting& lasting, const ProductArguments& product,
                const uint8_t* packed, Window window)
      : self_(self),
        lasting_(lasting),
        weight_(open_weight(self, product.weight, packed, lasting.table, 1.0F)),
        matrix_(window.matrix),
        row_(int(kAcross ? window.input : window.line)),
        column_(int(kAcross ? window.line : window.input)),
        steps_(int(pieces(window.inputs, kStep))) {
    const WeightArguments& shape = product.weight;
    const int row = row_ + self.index / kCopiers * kLanes;
    const int piece = column_ / kBlock * kBits * 4 + self.index % kCopiers;
    from_ = packed + find_whole(shape, matrix_, row).codes_at + int64_t(piece) * 16;
    rows_left_ = int(shape.rows) - row;
    pieces_left_ = int(shape.blocks) * kBits * 4 - piece;
  }

  INLINE void start_next(Stage& stage) {
    const WeightArguments& shape = *weight_.shape;
    const int own = self_.index % kCopiers;
    const uint32_t to =
        shared_address(&stage.codes[own / 4][self_.index / kCopiers * kLanes + own % 4 * 4]);
    UNROLLED for (int piece = 0; piece < kPieces; piece += kCopiers) {
      if (piece + kCopiers > kPieces && piece + own >= kPieces) break;
      start_copy(to + piece / 4 * uint32_t(sizeof stage.codes[0]), from_ + piece * 16,
                 rows_left_ > 0 && piece < pieces_left_ && started_ < steps_);
    }
    if constexpr (kAcross) {
      from_ += shape.blocks * (kStep * kBits * kQuad);
      rows_left_ -= kStep;
    } else {
      from_ += kPieces * 16;
      pieces_left_ -= kPieces;
    }
    if (finds_scalings()) {
      const FourPlaces places =
          find_four_scalings(weight_, scaled_row(started_), scaled_column(started_));
      prefetch(places.scales);
      if (kOffsetBits > 0) prefetch(places.offsets);
      if (kSuperBits > 0) prefetch(places.super_scales);
      if (kOffset == Offset::kCoded) prefetch(places.super_offsets);
    }
    ++started_;
  }

  INLINE void load_scalings(int step) {
    if (finds_scalings())
      loaded_ = load_four_scalings(weight_, scaled_row(step), scaled_column(step));
  }

  INLINE void store_scalings(int step) {
    if (!finds_scalings()) return;
    Words scales;
    Words offsets;
    UNROLLED for (int i = 0; i < 4; ++i) {
      const StoredScaling stored = stored_scaling(weight_, loaded_, scaled_column(step), i);
      if constexpr (kStaysNarrow) {
        scales.at[i] = twice(stored.scale);
        offsets.at[i] = kOffset == Offset::kFloat ? twice(stored.offset) : origin_at(stored.offset);
      } else {
        const Scaling scaling = decode_scaling(weight_, stored);
        scales.at[i] = word_of(scaling.scale * kUnit);
        offsets.at[i] = word_of(scaling.offset);
      }
    }
    const int span = self_.index / kFours;
    const int row = self_.index % kFours * 4;
    put_words(&lasting_.scales[step & 1][span][row], scales);
    if (kHasOffset) put_words(&lasting_.offsets[step & 1][span][row], offsets);
  }

  INLINE Weights part(const Stage& stage, int step, int part) const {
    const int span = (kAcross ? self_.index / 4 * 4 : part * 16) / kSpan;
    const Words quads = kAcross ? quads_across(stage, part) : quads_along(stage, part);
    const Words scales = own_rows(lasting_.scales[step & 1][span], part);
    const Words offsets = kHasOffset ? own_rows(lasting_.offsets[step & 1][span], part) : Words{};
    const auto value = [&](int output, int input) {
      const int row = kAcross ? input : output;
      const float element = element_of(weight_, quads.at[row], kAcross ? output : input);
      const float scale = float_of(scales.at[row]);
      return kHasOffset ? multiply_add(element, scale, float_of(offsets.at[row])) : element * scale;
    };
    Weights weights;
    UNROLLED for (int i = 0; i < 8; ++i) {
      const int output = i / 2;
      const int pair = i % 2;
      if constexpr (kStaysNarrow) {
        const uint32_t origin =
            kOffset == Offset::kZeroPoint ? offsets.at[output] : origin_at(kZero);
        weights(output, pair) =
            multiply_add_pairs(integer_pair(quads.at[output], pair, origin), scales.at[output],
                               kOffset == Offset::kFloat ? offsets.at[output] : kMinusZeros);
      } else {
        weights(output, pair) =
            narrow_pair(kDType, value(output, 2 * pair), value(output, 2 * pair + 1));
      }
    }
    return weights;
  }

 private:
  /// The threads that copy one panel, and its pieces of sixteen bytes in a step.
  static constexpr int kCopiers = kThreads / (kHeldRows / kLanes);
  static constexpr int kPieces = kHeldLines * 4;
  static constexpr int kFours = kHeldRows / 4;

  // Each of the first threads finds the scalings of four rows in one span.
  INLINE bool finds_scalings() const { return self_.index < kFours * kHeldSpans; }

  INLINE Row scaled_row(int step) const {
    const int row = row_ + self_.index % kFours * 4 + (kAcross ? step * kStep : 0);
    return find_whole(*weight_.shape, matrix_, min(row, int(weight_.shape->rows) - 4));
  }

  INLINE int scaled_column(int step) const {
    return column_ + self_.index / kFours * kSpan + (kAcross ? 0 : step * kStep);
  }

  /// A word for each of the four held rows that this thread decodes.
  INLINE Words own_rows(const uint32_t* words, int part) const {
    if constexpr (!kAcross) return get_words(words + self_.index / 4 * 4);
    const auto* pairs = reinterpret_cast<const TwoWords*>(words) + part * 8 + self_.index % 4;
    const TwoWords low = pairs[0];
    const TwoWords high = pairs[4];
    return {{low.at[0], low.at[1], high.at[0], high.at[1]}};
  }

  /// A thread's four outputs are a quad.
  INLINE Words quads_across(const Stage& stage, int part) const {
    const int quad = self_.index / 4 & 7;
    Words quads{};
    UNROLLED for (int width = 1; width <= 8; width *= 2) {
      if ((kBits & width) == 0) continue;
      const Words words =
          own_rows(stage.codes[self_.warp * kBits + plane_line(kBits, width, quad)], part);
      UNROLLED for (int i = 0; i < 4; ++i) quads.at[i] |= field_of(words.at[i], width, quad);
    }
    return quads;
  }

  /// A thread's four inputs are halves of two quads, which are joined before they are cut out.
  INLINE Words quads_along(const Stage& stage, int part) const {
    const int first = part % 2 * 4;
    const int later = self_.index / 2 & 1;
    const uint32_t halves = (self_.index & 1) == 0 ? 0x5410 : 0x7632;
    Words quads{};
    UNROLLED for (int width = 1; width <= 8; width *= 2) {
      if ((kBits & width) == 0) continue;
      const int line = part / 2 * kBits + (width == 8 ? later : 0);
      const Words low = own_rows(stage.codes[line + plane_line(kBits, width, first)], part);
      const Words high = own_rows(stage.codes[line + plane_line(kBits, width, first + 2)], part);
      UNROLLED for (int i = 0; i < 4; ++i) {
        const uint32_t joined = __byte_perm(low.at[i], high.at[i] >> plane_shift(width, 2), halves);
        quads.at[i] |= field_of(joined >> later * plane_shift(width, 1), width, first);
      }
    }
    return quads;
  }

  Thread self_;
  Lasting& lasting_;
  Weight weight_;
  int64_t matrix_;
  int row_;
  int column_;
  int steps_;
  int started_ = 0;
  const uint8_t* from_;
  int rows_left_;
  int pieces_left_;
  LoadedScalings loaded_{};
};
