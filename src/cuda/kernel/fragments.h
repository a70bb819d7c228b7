// A product for small batches of 16-bit rows, on tensor cores, straight from the codes.
//
// A block takes two panels and `kRows` rows, and its warps take turns at steps of 64 inputs.
// Weights are the left factor, and go from memory to registers with no shuffling: a sum does not
// care in what order its inputs come, so a thread's share of a block is simply one octet, of four
// neighbouring outputs.
//
// Tensor cores see bare elements, which are exact in 16 bits for all but the listed tables, and
// can neither overflow nor underflow. Scales are applied to each span's sums, in float32. Offsets
// multiply the inputs' total, which is one more product, with ones.
#pragma once

#include "cuda/kernel/copies.h"
#include "cuda/kernel/early_start.h"
#include "cuda/kernel/pairs.h"
#include "cuda/kernel/tensor_cores.h"
#include "gpu/kernel/fours.h"
#include "gpu/kernel/results.h"

using Arguments = ProductArguments;

constexpr int kOutputs = 2 * kLanes;
constexpr int kWarps = kThreads / kWarp;
constexpr int kEights = kRows / 8;
constexpr int kStepBlocks = kStep / kBlock;
constexpr int kTurnBlocks = kWarps * kStepBlocks;
/// Turns by which a warp's requests to the second-level cache lead its loads.
constexpr int kLead = 4;
/// Lifts dynamic8's smallest entries clear of float16's subnormals.
constexpr float kGain = kIsListed && kBits == 8 && kDType == kFloat16 ? 16384.0F : 1.0F;

struct Shared {
  Table table;
  float sums[kWarps][kRows][kOutputs + 1];
};

/// By pair of outputs, and by eight rows.
struct Sums {
  Fragment at[2][kEights];
};

/// The blocks of codes in a slice of the inputs.
struct Slice {
  int begin;
  int end;
};

/// Asks for this thread's share of a step of whole panels.
INLINE void prefetch_step(Weight weight, const FourRows& four, int block, int end, int octet) {
  if (block + kStepBlocks > end) return;
  UNROLLED for (int first = 0; first < kStepBlocks * kBits; first += 4) {
    if (first + 4 > kStepBlocks * kBits && first + octet >= kStepBlocks * kBits) break;
    prefetch(weight.bytes + four.rows[0].codes_at +
             uint32_t(block * kBits + first + octet) * kLineBytes);
  }
  const FourFields places = find_four_scalings(weight, four.fields, block * kBlock + octet * 16);
  prefetch(kOffsetBits > 0 && octet % 2 == 1 ? places.offsets : places.scales);
}

template <bool Whole>
INLINE Sums add_turns(Thread self, const Arguments& product, Weight weight, int64_t output,
                      const uint8_t* x, Band band, Slice slice) {
  const FourRows four = find_four<Whole>(weight, band.matrix, output);
  constexpr int kSpansInBlock = kSpan < kBlock ? 2 : 1;
  const int octet = self.index % 4;
  const uint8_t* rows[kEights];
  UNROLLED for (int n = 0; n < kEights; ++n) {
    const int64_t row = band.first + least(n * 8 + self.index % kWarp / 4, band.count - 1);
    rows[n] = x + (row * product.depth + octet * kOctet) * 2;
  }

  Sums sums{};
  const int blocks = int(product.weight.blocks);
  for (int start = slice.begin + self.warp * kStepBlocks; start < slice.end; start += kTurnBlocks) {
    // Everything is asked for before anything is used. A block beyond the row has zero inputs.
    FourCodes codes[kStepBlocks];
    Words inputs[kStepBlocks][kEights];
    FourScalings scalings[kStepBlocks][kSpansInBlock];
    UNROLLED for (int b = 0; b < kStepBlocks; ++b) {
      const int block = start + b;
      const int first = block * kBlock;
      codes[b] = get_four_codes<Whole>(weight, four, block < blocks ? block : blocks - 1, octet);
      UNROLLED for (int n = 0; n < kEights; ++n) {
        inputs[b][n] = first + octet * kOctet < int(product.depth)
                           ? get_words(rows[n] + uint32_t(first * 2))
                           : Words{};
      }
      UNROLLED for (int span = 0; span < kSpansInBlock; ++span) {
        scalings[b][span] = get_four_scalings<Whole>(weight, four, first + span * kSpan);
      }
    }
    if constexpr (Whole) prefetch_step(weight, four, start + kLead * kTurnBlocks, slice.end, octet);

    Sums products{};
    Fragment totals[kEights]{};
    UNROLLED for (int part = 0; part < kStepBlocks * kSpansInBlock; ++part) {
      const int b = part / kSpansInBlock;
      const int span = part % kSpansInBlock;
      // Where a block has two spans, the threads that hold the other one give zeros.
      const uint32_t mine = kSpansInBlock == 1 || octet / 2 == span ? ~0U : 0;
      UNROLLED for (int quad = 0; quad < 2; ++quad) {
        Words elements[2];
        UNROLLED for (int i = 0; i < 8; ++i) {
          const uint32_t own = codes[b].rows[i / 4 * 2 + i % 2].quads[quad];
          elements[i / 4].at[i % 4] = element_pair(weight, own, i / 2 % 2);
        }
        UNROLLED for (int n = 0; n < kEights; ++n) {
          const uint32_t low = inputs[b][n].at[2 * quad] & mine;
          const uint32_t high = inputs[b][n].at[2 * quad + 1] & mine;
          UNROLLED for (int m = 0; m < 2; ++m) {
            multiply_fragments(products.at[m][n], elements[m], low, high);
          }
          if (kHasOffset) multiply_fragments(totals[n], {{kOnes, kOnes, kOnes, kOnes}}, low, high);
        }
      }
      if (kSpan > kBlock && b == 0) continue;
      UNROLLED for (int n = 0; n < kEights; ++n) {
        UNROLLED for (int i = 0; i < 8; ++i) {
          float& sum = sums.at[i / 4][n].at[i % 4];
          sum = add_span(sum, scalings[b][span].rows[i / 2],
                         products.at[i / 4][n].at[i % 4] * (1 / kGain), totals[n].at[i % 2]);
        }
        products.at[0][n] = products.at[1][n] = totals[n] = {};
      }
    }
  }
  return sums;
}

INLINE void run(Thread self, Shared& shared, const Arguments& product, const uint8_t* x,
                const uint8_t* packed, uint8_t* out, const uint8_t* extra, const uint8_t* bands) {
  // The bands of the same outputs run together, so that they share the weights' trip from memory.
  const uint32_t column = uint32_t(self.block) / uint32_t(product.bands);
  const uint32_t pairs = uint32_t(pieces(product.result.outputs, kOutputs));
  const uint32_t layer = column / pairs;
  const int64_t first = int64_t(column - layer * pairs) * kOutputs;
  const int length = int(pieces(product.slice, kBlock));
  const Slice slice{int(layer) * length, min(int(layer + 1) * length, int(product.weight.blocks))};
  const int own = self.index % kWarp / 4 * 4;
  const auto prefetch_first_turns = [&](int64_t matrix) {
    if (!are_whole(product.weight, matrix, first + kOutputs)) return;
    const Weight weight{&product.weight, packed, nullptr};
    const FourRows four = find_four<true>(weight, matrix, first + own);
    UNROLLED for (int turn = 0; turn < kLead; ++turn) {
      const int block = slice.begin + self.warp * kStepBlocks + turn * kTurnBlocks;
      prefetch_step(weight, four, block, slice.end, self.index % 4);
    }
  };
  if (product.listed_bands == 0) prefetch_first_turns(0);
  take_turn();
  const Band band = find_band(product, bands, self.block - column * product.bands, kRows);
  if (band.count == 0) return;

  Sums sums{};
  if (band.matrix >= 0) {
    if (product.listed_bands != 0) prefetch_first_turns(band.matrix);
    const Weight weight = open_weight(self, product.weight, packed, shared.table, kGain);
    x = rows_for(product, x, first);
    sums = are_whole(product.weight, band.matrix, first + kOutputs)
               ? add_turns<true>(self, product, weight, first + own, x, band, slice)
               : add_turns<false>(self, product, weight, first + own, x, band, slice);
  }
  UNROLLED for (int n = 0; n < kEights; ++n) {
    UNROLLED for (int i = 0; i < 8; ++i) {
      const int row = n * 8 + self.index % 4 * 2 + i % 2;
      shared.sums[self.warp][row][own + i / 2] = sums.at[i / 4][n].at[i % 4];
    }
  }
  wait_for_block();

  const int output = self.index % kOutputs;
  if (first + output >= product.result.outputs) return;
  for (int row = self.index / kOutputs; row < band.count; row += kThreads / kOutputs) {
    float sum = 0;
    UNROLLED for (int warp = 0; warp < kWarps; ++warp) sum += shared.sums[warp][row][output];
    put_result(product.result, out, extra, band.matrix, layer * product.rows + band.first + row,
               first + output, sum);
  }
}
