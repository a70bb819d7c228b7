// The product of many 16-bit rows, on tensor cores.
//
// A block takes `kRows` rows and as many outputs as it has threads, in steps of 64 inputs. Copies
// run several steps ahead, into a ring of *stages* in its own memory. Two choices are made in
// cuda/backend.cpp: the `Factor`, which gives a thread its weights, and how `add_part` multiplies.
#pragma once

#include "cuda/kernel/early_start.h"
#include "cuda/kernel/shares.h"
#include "gpu/kernel/results.h"

using Arguments = ProductArguments;

constexpr int kStageBytes = sizeof(Slab<kRows>) + sizeof(Factor::Stage);
constexpr int kRoomForStages = (kSharedBytes - sizeof(Factor::Lasting) - 1024) / kStageBytes;
constexpr int kStages = kRoomForStages < kMostStages ? kRoomForStages : kMostStages;
constexpr int kLead = kStages - kStagesInUse;
/// Bands that run together, and so share the weights' trip from memory.
constexpr uint32_t kBandsTogether = 8;

struct Ring {
  Slab<kRows> left[kStages];
  Factor::Stage right[kStages];
  Factor::Lasting lasting;
};

union Shared {
  Ring ring;
  float sums[kRows][kThreads + 4];
};

static_assert(kLead >= 1 && sizeof(Shared) <= kSharedBytes, "the route gave too little memory");

INLINE int next_stage(int stage) { return stage + 1 == kStages ? 0 : stage + 1; }

INLINE void add_steps(Thread self, Ring& ring, const Arguments& product, const uint8_t* left,
                      const uint8_t* right, Portion rows, Portion outputs, Sums& sums) {
  SlabCopier<kRows, kLeftAcross> copier(self, product.left, left, rows);
  Factor factor(self, ring.lasting, product, right, outputs);
  int filling = 0;
  const auto start_next = [&] {
    factor.start_next(ring.right[filling]);
    copier.start_next(ring.left[filling]);
    close_copies();
    filling = next_stage(filling);
  };
  ROLLED for (int step = 0; step < kLead; ++step) start_next();
  factor.prepare(0);

  int stage = 0;
  ROLLED for (int step = 0; step * kStep < rows.inputs; ++step) {
    wait_for_copies<kLead - 1>();
    publish_copies();
    wait_for_block();
    start_next();
    factor.prepare(step + 1);
    // There must be no branch among the parts, or NVIDIA's assembler runs them one at a time.
    UNROLLED for (int part = 0; part < kParts; ++part) {
      Weights weights = factor.part(ring.right[stage], step, part);
      add_part(self, sums, weights, ring.left[stage], part);
    }
    stage = next_stage(stage);
  }
  wait_for_sums(sums);
  wait_for_copies<0>();
  wait_for_block();
}

/// By way of the block's memory, so that neighbouring threads write neighbouring octets.
INLINE void put_sums(Thread self, Shared& shared, Sums& sums, const ResultArguments& result,
                     uint8_t* out, const uint8_t* extra, Band band, int64_t first) {
  UNROLLED for (int i = 0; i < kRows / 4; ++i) {
    Words four;
    UNROLLED for (int j = 0; j < 4; ++j) four.at[j] = word_of(sums(j, i / 2, i % 2));
    put_words(&shared.sums[i / 2 * 8 + self.index % 4 * 2 + i % 2][self.index / 4 * 4], four);
  }
  wait_for_block();

  constexpr int kOctets = kThreads / kOctet;
  const int own = self.index % kOctets * kOctet;
  if (first + own >= result.outputs) return;
  for (int row = self.index / kOctets; row < int(band.count); row += kThreads / kOctets) {
    const auto* line = reinterpret_cast<const uint8_t*>(&shared.sums[row][own]);
    put_results(result, out, extra, band.matrix, band.first + row, first + own,
                get_floats(line, kFloat32, true, {0, kOctet, 1}));
  }
}

INLINE void run(Thread self, Shared& shared, const Arguments& product, const uint8_t* left,
                const uint8_t* right, uint8_t* out, const uint8_t* extra, const uint8_t* bands) {
  const bool over_bands = product.sums_over_bands != 0;
  const uint32_t wide = uint32_t(pieces(product.result.outputs, kThreads));
  const uint32_t high = uint32_t(over_bands ? pieces(product.rows, kRows) : product.bands);
  // A layer is a slice of the inputs, or for `tgmm` a band of them. Each has a result of its own.
  const uint32_t layer = uint32_t(self.block) / (wide * high);
  const uint32_t in_layer = uint32_t(self.block) - layer * wide * high;
  const uint32_t top = in_layer / (wide * kBandsTogether) * kBandsTogether;
  const uint32_t together = min(kBandsTogether, high - top);
  const uint32_t down = top + (in_layer - top * wide) % together;
  const int64_t first = int64_t((in_layer - top * wide) / together) * kThreads;
  const int count = int(least(kThreads, product.result.outputs - first));

  take_turn();
  const Band band = find_band(product, bands, over_bands ? layer : down, kRows);
  const int64_t line = int64_t(down) * kRows;
  const int64_t input = layer * product.slice;
  const Portion rows = over_bands ? Portion{0, line, int(least(kRows, product.rows - line)),
                                            band.first, int(band.count)}
                                  : Portion{0, band.first, int(band.count), input,
                                            int(least(product.slice, product.depth - input))};
  if (rows.lines == 0) return;

  Sums sums{};
  if (band.matrix >= 0) {
    add_steps(self, shared.ring, product, rows_for(product, left, first), right, rows,
              {band.matrix, first, count, rows.input, rows.inputs}, sums);
  }
  put_sums(self, shared, sums, product.result, out, extra,
           {layer * product.rows + rows.line, rows.lines, band.matrix}, first);
}
