// Presenting any part of any packed weight to the kernels in the one form that they take.
// Narrow panels, scale types and awkward groups all stop here.
#pragma once

#include <cstdint>

#include "cpu/plan.h"
#include "cpu/scratch.h"
#include "tensor/scalings.h"

namespace packmul::detail::cpu {

class PanelReader {
 public:
  /// What reading gives: the weight's values, or its integers, as if every scale were 1.
  enum class Reading : uint8_t { kValues, kIntegers };

  PanelReader(const Packed& packed, const KernelPlan& plan, Reading reading = Reading::kValues);

  const KernelPlan& plan() const { return plan_; }
  const Geometry& geometry() const { return geometry_; }

  /// Up to `most` columns of a panel, from `column`. Both are multiples of 64.
  /// For a ragged plan this also fills `scratch.boundaries`.
  Weights read(Panel panel, int64_t column, int64_t most, Scratch& scratch) const;

  /// The same, for up to `kFloatChunk` columns, decoded into a tile.
  Weights decode(Panel panel, int64_t column, int64_t most, Scratch& scratch,
                 Scratch::Tile& to) const;

  /// The scale of each row's first group.
  FloatLine first_scales(Panel panel) const;

 private:
  ScaleSource scales_of(Panel panel, int64_t column, int64_t spans, Scratch& scratch) const;
  const std::byte* read_codes(Panel panel, int64_t column, int64_t depth, Scratch& scratch) const;
  ScaleSource stored_scales(Panel panel, int64_t column) const;
  ScaleSource sample_scales(Panel panel, int64_t column, int64_t spans, Scratch& scratch) const;

  const Packed& packed_;
  const Geometry& geometry_;
  KernelPlan plan_;
  Reading reading_;
  Tables tables_;
  ResidentScalings scalings_;
  ScaleCoding coding_;
  ExpandScales* expand_scales_;
};

}  // namespace packmul::detail::cpu
