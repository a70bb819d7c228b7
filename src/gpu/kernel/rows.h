// A product for one row or a few, in float32, straight from the codes.
//
// A block takes one panel and `kRows` rows. Each thread has four of the outputs, for a slice of
// the inputs. The slices are added in order at the end, so a result is the same every time.
#pragma once

#include "gpu/kernel/fours.h"
#include "gpu/kernel/results.h"

typedef ProductArguments Arguments;

PACKMUL_CONSTANT int kSlices = kThreads / 4;
PACKMUL_CONSTANT int kValueBytes = kDType == kFloat32 ? 4 : 2;
PACKMUL_CONSTANT int kSpanOctets = (kSpan < kBlock ? kSpan : kBlock) / kOctet;

struct Shared {
  Table table;
  float sums[kSlices][kRows][kLanes];
};

struct Sums {
  float at[kRows][4];
};

/// `Whole` also means that the activations are in aligned octets.
template <bool Whole>
INLINE Sums add_slice(ARGUMENTS Arguments& product, Weight weight, int64_t output,
                      const DEVICE uint8_t* x, Band band, int slice) {
  const FourRows four = find_four<Whole>(weight, band.matrix, output);
  const int depth = int(product.depth);
  Sums sums = {};
  for (int block = slice; block < int(product.weight.blocks); block += kSlices) {
    UNROLLED for (int first = 0; first < kBlock / kOctet; first += kSpanOctets) {
      Sums products = {};
      float totals[kRows] = {};
      UNROLLED for (int step = 0; step < kSpanOctets; ++step) {
        const FourCodes codes = get_four_codes<Whole>(weight, four, block, first + step);
        const int input = block * kBlock + (first + step) * kOctet;
        UNROLLED for (int row = 0; row < kRows; ++row) {
          const DEVICE uint8_t* own =
              x + (band.first + least(row, band.count - 1)) * product.depth * kValueBytes;
          Floats values = {};
          if (input < depth) {
            values = get_floats(own + input * kValueBytes, kDType, Whole,
                                {0, Whole ? kOctet : depth - input, 1});
          }
          UNROLLED for (int i = 0; i < kOctet; ++i) {
            totals[row] += values.at[i];
            UNROLLED for (int j = 0; j < 4; ++j) {
              const float element = element_of(weight, codes.rows[j].quads[i / 4], i % 4);
              products.at[row][j] = multiply_add(element, values.at[i], products.at[row][j]);
            }
          }
        }
      }
      const FourScalings scalings =
          get_four_scalings<Whole>(weight, four, block * kBlock + first * kOctet);
      UNROLLED for (int i = 0; i < kRows * 4; ++i) {
        sums.at[i / 4][i % 4] = add_span(sums.at[i / 4][i % 4], scalings.rows[i % 4],
                                         products.at[i / 4][i % 4], totals[i / 4]);
      }
    }
  }
  return sums;
}

INLINE void run(Thread self, SHARED Shared& shared, ARGUMENTS Arguments& product,
                const DEVICE uint8_t* x, const DEVICE uint8_t* packed, DEVICE uint8_t* out,
                const DEVICE uint8_t* extra, const DEVICE uint8_t* bands) {
  const uint32_t panel = uint32_t(self.block) / uint32_t(product.bands);
  const Band band = find_band(product, bands, self.block - panel * product.bands, kRows);
  if (band.count == 0) return;
  const int64_t first = int64_t(panel) * kLanes;
  const int slice = self.index / 4;
  const int lane = self.index % 4 * 4;

  Sums sums = {};
  if (band.matrix >= 0) {
    const Weight weight = open_weight(self, product.weight, packed, shared.table, 1.0F);
    const bool vectors = product.left.array.aligned != 0 && (product.depth & (kOctet - 1)) == 0;
    sums = vectors && are_whole(product.weight, band.matrix, first + kLanes)
               ? add_slice<true>(product, weight, first + lane, x, band, slice)
               : add_slice<false>(product, weight, first + lane, x, band, slice);
  }
  UNROLLED for (int i = 0; i < kRows * 4; ++i) {
    shared.sums[slice][i / 4][lane + i % 4] = sums.at[i / 4][i % 4];
  }
  wait_for_block();

  const int row = self.index / kLanes;
  const int output = self.index % kLanes;
  if (row >= band.count || first + output >= product.result.outputs) return;
  float sum = 0;
  for (int i = 0; i < kSlices; ++i) sum += shared.sums[i][row][output];
  put_result(product.result, out, extra, band.matrix, band.first + row, first + output, sum);
}
