// The general product: either factor in either direction, the right one plain or packed.
//
// A block makes a square of results. Step by step it brings a sheet of each factor into its own
// memory, as `kDType`, with a line's inputs side by side. Then the back end's `Square`
// multiplies the sheets.
#pragma once

#include "gpu/kernel/results.h"
#include "gpu/kernel/runs.h"

typedef ProductArguments Arguments;

struct Shared {
  alignas(16) float sheets[2 * kTile * kSheetStride];  // at the end, the sums
  Table table;
};

/// Neighbouring threads should read neighbouring memory, and write to different banks.
INLINE SheetOctet octet_of(int item, bool across, bool packed) {
  const int octets = kSheetInputs / kOctet;
  if (across) return {(item / (2 * kSheetInputs) * 2 + item % 2) * kOctet, item / 2 % kSheetInputs};
  if (packed) return {item % kTile, item / kTile * kOctet};
  return {item / octets, item % octets * kOctet};
}

INLINE void stage_plain(Thread self, SHARED float* sheet, ARGUMENTS OperandArguments& operand,
                        const DEVICE uint8_t* array, Window window) {
  const bool across = operand.input_stride != 1;
  const int64_t corner = window.matrix * operand.matrix_stride + window.line * operand.line_stride +
                         window.input * operand.input_stride;
  for (int item = self.index; item < kTile * kSheetInputs / kOctet; item += kThreads) {
    const SheetOctet place = octet_of(item, across, false);
    const int64_t lines = window.lines - place.line;
    const int64_t inputs = window.inputs - place.input;
    const Stretch stretch = {
        corner + place.line * operand.line_stride + place.input * operand.input_stride,
        lines <= 0 || inputs <= 0 ? 0
        : across                  ? lines
                                  : inputs,
        across ? operand.line_stride : 1};
    stage(sheet, place, across,
          get_floats(array, int(operand.array.dtype), operand.array.aligned != 0, stretch));
  }
}

INLINE void stage_packed(Thread self, SHARED float* sheet, Weight weight, bool across,
                         Window window) {
  for (int item = self.index; item < kTile * kSheetInputs / kOctet; item += kThreads) {
    const SheetOctet place = octet_of(item, across, true);
    const int64_t line = window.line + place.line;
    const int64_t input = window.input + place.input;
    Floats values = {};
    if (place.line < window.lines && place.input < window.inputs) {
      const Row row = find_row(*weight.shape, window.matrix, across ? input : line);
      values = get_values(weight, row, across ? line : input);
    }
    stage(sheet, place, across, values);
  }
}

template <class Runs>
INLINE void add_runs(Thread self, THREAD Square& square, SHARED float* sheets, PlainRuns left,
                     Runs right, int64_t steps) {
  left.fetch_next();
  right.fetch_next();
  for (; steps > 0; --steps) {
    left.put_in(sheets);
    right.put_in(sheets + kTile * kSheetStride);
    wait_for_block();
    if (steps > 1) {
      left.fetch_next();
      right.fetch_next();
    }
    add_sheets(self, square, sheets, sheets + kTile * kSheetStride);
    wait_for_block();
  }
}

/// Adds the full steps if they can be moved in runs, and gives the inputs that it took.
INLINE int64_t add_full_steps(Thread self, THREAD Square& square, SHARED float* sheets,
                              ARGUMENTS Arguments& product, const DEVICE uint8_t* left,
                              const DEVICE uint8_t* right, Weight weight, Window rows,
                              Window columns) {
  const int64_t steps = rows.inputs / kSheetWords;
  const bool across = product.across != 0;
  if (kDType != kFloat32 || steps == 0 || !PlainRuns::fit(product.left, rows) ||
      !(kPacked ? packed_runs_fit(product.weight, across, columns)
                : PlainRuns::fit(product.right, columns))) {
    return 0;
  }
  const PlainRuns own(self, product.left, left, rows);
  if (!kPacked) {
    add_runs(self, square, sheets, own, PlainRuns(self, product.right, right, columns), steps);
  } else if (across) {
    add_runs(self, square, sheets, own, PackedRuns<true>(self, weight, columns), steps);
  } else {
    add_runs(self, square, sheets, own, PackedRuns<false>(self, weight, columns), steps);
  }
  return steps * kSheetWords;
}

INLINE void run(Thread self, SHARED Shared& shared, ARGUMENTS Arguments& product,
                const DEVICE uint8_t* left, const DEVICE uint8_t* right, DEVICE uint8_t* out,
                const DEVICE uint8_t* extra, const DEVICE uint8_t* bands,
                const DEVICE uint8_t* left_scales, const DEVICE uint8_t* right_scales) {
  // Blocks that run together share their rows, and walk one matrix.
  const int64_t outputs = product.result.outputs;
  const uint32_t across_result = uint32_t(pieces(outputs, kTile));
  const int64_t column = int64_t(uint32_t(self.block) % across_result) * kTile;
  const uint32_t down = uint32_t(self.block) / across_result;
  const uint32_t per_band =
      product.sums_over_bands != 0 ? uint32_t(pieces(product.rows, kTile)) : 1;
  const Band band = find_band(product, bands, down / per_band, kTile);

  Window rows = {0, band.first, band.count, 0, product.depth};
  int64_t first_result = band.first;
  if (product.sums_over_bands != 0) {
    const int64_t line = int64_t(down % per_band) * kTile;
    rows = Window{0, line, least(kTile, product.rows - line), band.first, band.count};
    first_result = down / per_band * product.rows + line;
  }
  if (rows.lines == 0) return;

  Square square = empty_square();
  if (band.matrix >= 0) {
    Weight weight = {};
    if (kPacked) weight = open_weight(self, product.weight, right, shared.table, 1.0F);
    const int64_t done =
        add_full_steps(self, square, shared.sheets, product, left, right, weight, rows,
                       {band.matrix, column, outputs - column, rows.input, rows.inputs});
    rows.input += done;
    rows.inputs -= done;
    SHARED float* second = shared.sheets + kTile * kSheetStride;
    for (; rows.inputs > 0; rows.input += kSheetInputs, rows.inputs -= kSheetInputs) {
      const Window columns = {band.matrix, column, outputs - column, rows.input, rows.inputs};
      stage_plain(self, shared.sheets, product.left, left, rows);
      if (kPacked) {
        stage_packed(self, second, weight, product.across != 0, columns);
      } else {
        stage_plain(self, second, product.right, right, columns);
      }
      wait_for_block();
      add_sheets(self, square, shared.sheets, second);
      wait_for_block();
    }
  }
  put_square(self, square, shared.sheets);
  wait_for_block();

  const int output = self.index % kTile;
  if (column + output >= outputs) return;
  for (int row = self.index / kTile; row < rows.lines; row += kThreads / kTile) {
    float sum = shared.sheets[row * kSumsStride + output];
    if (product.right.scaled != 0 && band.matrix >= 0) {
      sum *= get<float>(right_scales, band.matrix * outputs + column + output);
    }
    if (product.left.scaled != 0) sum *= get<float>(left_scales, rows.line + row);
    put_result(product.result, out, extra, band.matrix, first_result + row, column + output, sum);
  }
}
