// The parts of LoRA that are not an ordinary float product.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/schedule.h"
#include "decoder/weights.h"

namespace packmul::detail::lm {

/// An adapter's second half. Its sums are too short to run along a vector, so it keeps a copy of
/// `up`, scaled, with an output in each lane.
class Raising {
 public:
  Raising(const cpu::Kernels& kernels, const Adapter& adapter);

  int64_t rank() const { return rank_; }

  /// Adds to the rows of `out` that `segments` name. Strides are in floats.
  void add(const float* lowered, int64_t lowered_stride, std::span<const cpu::Segment> segments,
           cpu::Schedule& schedule, float* out, int64_t out_stride) const;
  /// The same for one row, on this thread.
  void add_row(const float* lowered, float* out) const;

 private:
  void accumulate(cpu::Rows lowered, int64_t matrix, int64_t tile, cpu::FloatLine* sums) const;

  const cpu::Kernels* kernels_;
  int64_t rank_;
  int64_t outputs_;
  int64_t tiles_;
  std::vector<cpu::FloatLine> lines_;  // [matrix][tile][rank]
};

class EmbeddingAdapter {
 public:
  /// `adapter` must outlive it.
  EmbeddingAdapter(const cpu::Kernels& kernels, const Adapter& adapter)
      : down_(&adapter.down), raising_(kernels, adapter) {}

  void add_for_token(int32_t token, float* row) const;

 private:
  const ArrayView* down_;
  Raising raising_;
};

}  // namespace packmul::detail::lm
