// The right factor of `stages`, when it is packed in whole panels.
//
// Codes are copied to a block's memory as they are, and decoded in the registers that tensor cores
// read.
#pragma once

#include "cuda/kernel/held_scalings.h"
#include "cuda/kernel/shares.h"

constexpr int kHeldLines = kHeldColumns / kBlock * kBits;

class Factor {
 public:
  /// The panels' lines side by side, with a gap that spreads them over the banks.
  struct Stage {
    alignas(16) uint32_t codes[kHeldLines][kHeldRows + kLanes];
  };

  struct Lasting {
    HeldScalings scalings;
    Table table;
  };

  INLINE Factor(Thread self, Lasting& lasting, const ProductArguments& product,
                const uint8_t* packed, Portion portion)
      : self_(self),
        lasting_(lasting),
        weight_(open_weight(self, product.weight, packed, lasting.table, 1.0F)),
        finder_(self, weight_, portion) {
    const WeightArguments& shape = product.weight;
    const int row = int(kAcross ? portion.input : portion.line) + self.index / kCopiers * kLanes;
    const int first = int(kAcross ? portion.line : portion.input) / kBlock * kBits * 4;
    const int piece = first + self.index % kCopiers;
    from_ = packed + find_whole(shape, portion.matrix, row).codes_at + int64_t(piece) * 16;
    if constexpr (kAcross) {
      rows_left_ = int(portion.input) + portion.inputs - row;
      pieces_left_ = int(shape.blocks) * kBits * 4 - piece;
    } else {
      rows_left_ = int(shape.rows) - row;
      pieces_left_ = first + int(pieces(portion.inputs, kBlock)) * kBits * 4 - piece;
    }
  }

  INLINE void start_next(Stage& stage) {
    const int own = self_.index % kCopiers;
    const uint32_t to =
        shared_address(&stage.codes[own / 4][self_.index / kCopiers * kLanes + own % 4 * 4]);
    UNROLLED for (int piece = 0; piece < kPieces; piece += kCopiers) {
      if (piece + kCopiers > kPieces && piece + own >= kPieces) break;
      start_copy(to + piece / 4 * uint32_t(sizeof stage.codes[0]), from_ + piece * 16,
                 rows_left_ > 0 && piece < pieces_left_);
    }
    if constexpr (kAcross) {
      from_ += weight_.shape->blocks * (kStep * kBits * kQuad);
      rows_left_ -= kStep;
    } else {
      from_ += kPieces * 16;
      pieces_left_ -= kPieces;
    }
  }

  /// For each step in turn, a barrier before its parts.
  INLINE void prepare(int step) { finder_.put(lasting_.scalings, step); }

  /// For each part in turn.
  INLINE Weights part(const Stage& stage, int step, int part) {
    const Words quads = kAcross ? quads_across(stage, part) : quads_along(stage, part);
    if (kAcross || part * 16 % kSpan == 0) {
      const int span = (kAcross ? self_.index / 4 * 4 : part * 16) / kSpan;
      scales_ = own_rows(lasting_.scalings.scales[step & 1][span], part);
      if (kHasOffset) offsets_ = own_rows(lasting_.scalings.offsets[step & 1][span], part);
    }
    const auto value = [&](int output, int input) {
      const int row = kAcross ? input : output;
      const float element = element_of(weight_, quads.at[row], kAcross ? output : input);
      const float scale = float_of(scales_.at[row]);
      return kHasOffset ? multiply_add(element, scale, float_of(offsets_.at[row]))
                        : element * scale;
    };
    Weights weights;
    UNROLLED for (int i = 0; i < 8; ++i) {
      const int output = i / 2;
      const int pair = i % 2;
      if constexpr (kStaysNarrow) {
        const uint32_t origin =
            kOffset == Offset::kZeroPoint ? offsets_.at[output] : origin_at(kZero);
        weights(output, pair) =
            multiply_add_pairs(integer_pair(quads.at[output], pair, origin), scales_.at[output],
                               kOffset == Offset::kFloat ? offsets_.at[output] : kMinusZeros);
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
  ScalingsFinder finder_;
  const uint8_t* from_;
  int rows_left_;
  int pieces_left_;
  Words scales_{};
  Words offsets_{};
};
