// A step's share of a plain 16-bit factor, in a block's memory: a *slab*.
//
// It is made of runs of 128 bytes. If the factor's inputs lie side by side, a run is a line's 64
// inputs. If they lie *across*, it is 64 lines at one input, and each 64 lines have 64 runs. The
// sixteen-byte pieces of run r are exchanged by r % 8, so that no reader meets a conflict of banks.
// That is the layout which the PTX manual calls the 128-byte swizzle.
#pragma once

#include "cuda/kernel/copies.h"

constexpr int kRunBytes = 128;
constexpr int kRunPieces = 8;

template <int Lines>
struct alignas(8 * kRunBytes) Slab {
  uint8_t bytes[Lines * kRunBytes];
};

INLINE uint32_t piece_at(uint32_t run, uint32_t piece) {
  return run * kRunBytes + (piece ^ run % kRunPieces) * 16;
}

/// The lines and inputs of a factor that a block takes, counted in 32 bits.
struct Portion {
  int64_t matrix;
  int64_t line;
  int lines;
  int64_t input;
  int inputs;
};

/// One thread's part in filling slabs, step after step. What is beyond the portion becomes zeros.
///
/// `Dealt` puts line 4g + i of every 32 in run 8i + g.
template <int Lines, bool Across, bool Dealt = false>
class SlabCopier {
 public:
  INLINE SlabCopier(Thread self, const OperandArguments& operand, const uint8_t* array,
                    Portion portion) {
    const int run = self.index / kRunPieces;
    const int piece = self.index % kRunPieces;
    const int line = Across ? piece * kOctet : line_in(run);
    const int input = Across ? run : piece * kOctet;
    from_ = array + 2 * (portion.matrix * operand.matrix_stride +
                         (portion.line + line) * operand.line_stride +
                         (portion.input + input) * operand.input_stride);
    stride_ = uint32_t(2 * (Across ? operand.input_stride : operand.line_stride));
    to_ = piece_at(run, piece);
    lines_ = portion.lines - line;
    inputs_ = portion.inputs - input;
  }

  INLINE void start_next(Slab<Lines>& slab) {
    UNROLLED for (int run = 0; run < Lines; run += kRunsAtOnce) {
      if (run + kRunsAtOnce > Lines && to_ >= (Lines - run) * kRunBytes) break;
      const int line = Across ? run / kStep * kStep : line_in(run);
      const int input = Across ? run % kStep : 0;
      const uint64_t offset =
          Across ? uint64_t(stride_) * input + 2 * line : uint64_t(stride_) * line;
      start_copy(shared_address(&slab) + to_ + run * kRunBytes, from_ + offset,
                 line < lines_ && input < inputs_);
    }
    from_ += Across ? uint64_t(stride_) * kStep : kRunBytes;
    inputs_ -= kStep;
  }

 private:
  static constexpr int kRunsAtOnce = kThreads / kRunPieces;

  static INLINE int line_in(int run) {
    return Dealt ? run / 32 * 32 + run % 8 * 4 + run % 32 / 8 : run;
  }

  const uint8_t* from_;
  uint32_t stride_;
  uint32_t to_;
  int lines_;
  int inputs_;
};

/// Four matrices of 8 x 8, whose rows are at the addresses that the lanes give, eight by eight.
/// Lane 4g + t gets word t of row g from each, or from its transpose.
template <bool Transposed>
INLINE Words load_matrices(uint32_t row) {
  Words words;
  uint32_t* d = words.at;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
                 : "r"(row)
                 : "memory");
  }
  return words;
}
