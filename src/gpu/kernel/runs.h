// The quick way for `tiles` to fill sheets of float32, where they are full and aligned.
//
// Each thread moves one *run* of sixteen neighbouring values for each factor. It finds its place
// once, and fetches a step's run while the step before is being multiplied.
#pragma once

#include "gpu/kernel/fours.h"
#include "gpu/kernel/sheets.h"
#include "gpu/kernel/values.h"

PACKMUL_CONSTANT int kRun = 2 * kOctet;

/// Where a thread's run starts. Neighbouring threads read a panel's neighbouring lanes.
INLINE SheetOctet run_of(Thread self, bool across, bool packed) {
  if (across) return {self.index / kSheetWords * kRun, self.index % kSheetWords};
  if (packed) return {self.index % kTile, self.index / kTile * kRun};
  return {self.index / 2, self.index % 2 * kRun};
}

INLINE SheetOctet second_half(SheetOctet run, bool across) {
  return {run.line + (across ? kOctet : 0), run.input + (across ? 0 : kOctet)};
}

class PlainRuns {
 public:
  static INLINE bool fit(ARGUMENTS OperandArguments& operand, Window window) {
    const bool across = operand.input_stride != 1;
    const int64_t stride = across ? operand.input_stride : operand.line_stride;
    return operand.array.aligned != 0 && operand.array.dtype != kInt8 && stride % kOctet == 0 &&
           (across ? window.lines >= kTile : window.input % kOctet == 0);
  }

  /// The last line stands in for those beyond it, whose sums are not used.
  INLINE PlainRuns(Thread self, ARGUMENTS OperandArguments& operand, const DEVICE uint8_t* array,
                   Window window)
      : dtype_(int(operand.array.dtype)),
        across_(operand.input_stride != 1),
        run_(run_of(self, across_, false)) {
    const int size = dtype_ == kFloat32 ? 4 : 2;
    const int64_t line = window.line + least(run_.line, window.lines - 1);
    from_ = array + size * (window.matrix * operand.matrix_stride + line * operand.line_stride +
                            (window.input + run_.input) * operand.input_stride);
    stride_ = size * kSheetWords * operand.input_stride;
  }

  INLINE void fetch_next() {
    UNROLLED for (int i = 0; i < 4; ++i) {
      if (i < 2 || dtype_ == kFloat32) words_[i] = get_words(from_ + 16 * i);
    }
    from_ += stride_;
  }

  INLINE void put_in(SHARED float* sheet) const {
    UNROLLED for (int part = 0; part < 2; ++part) {
      Floats values;
      if (dtype_ == kFloat32) {
        UNROLLED for (int i = 0; i < kOctet; ++i) {
          values.at[i] = float_of(words_[2 * part + i / 4].at[i % 4]);
        }
      } else {
        UNROLLED for (int i = 0; i < kOctet; ++i) {
          values.at[i] = widen(dtype_, words_[part].at[i / 2], i % 2);
        }
      }
      stage(sheet, part == 0 ? run_ : second_half(run_, across_), across_, values);
    }
  }

 private:
  int dtype_;
  bool across_;
  SheetOctet run_;
  const DEVICE uint8_t* from_;
  int64_t stride_;
  Words words_[4] = {};
};

/// Whether each run of a packed factor lies in a whole panel, and has one scale.
INLINE bool packed_runs_fit(ARGUMENTS WeightArguments& shape, bool across, Window window) {
  const int64_t end =
      across ? window.input + window.inputs / kSheetWords * kSheetWords : window.line + kTile;
  return !kOrdered && window.lines >= kTile && are_whole(shape, window.matrix, end) &&
         shape.group.shift >= 4 && shape.columns <= kLongestFastRow;
}

template <bool Across>
class PackedRuns {
 public:
  INLINE PackedRuns(Thread self, Weight weight, Window window)
      : weight_(weight),
        run_(run_of(self, Across, true)),
        matrix_(window.matrix),
        row_(Across ? window.input + run_.input : window.line + run_.line),
        column_(int(Across ? window.line + run_.line : window.input + run_.input)) {}

  INLINE void fetch_next() {
    const Row row = find_whole(*weight_.shape, matrix_, row_);
    UNROLLED for (int part = 0; part < 2; ++part) {
      codes_[part] =
          get_codes(weight_, row, uint32_t(column_) / kBlock, (column_ / kOctet & 2) + part);
    }
    stored_ = get_stored_scaling(weight_, row, group_at(weight_, column_));
    row_ += Across ? kSheetWords : 0;
    column_ += Across ? 0 : kSheetWords;
  }

  INLINE void put_in(SHARED float* sheet) const {
    const Scaling scaling = decode_scaling(weight_, stored_);
    UNROLLED for (int part = 0; part < 2; ++part) {
      Floats values;
      UNROLLED for (int i = 0; i < kOctet; ++i) {
        values.at[i] = value_of(element_of(weight_, codes_[part].quads[i / 4], i % 4), scaling);
      }
      stage(sheet, part == 0 ? run_ : second_half(run_, Across), Across, values);
    }
  }

 private:
  Weight weight_;
  SheetOctet run_;
  int64_t matrix_;
  int64_t row_;
  int column_;
  Codes codes_[2] = {};
  StoredScaling stored_ = {};
};
