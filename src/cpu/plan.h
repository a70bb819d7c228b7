// Deciding how a weight will be multiplied. These are pure functions of their arguments.
#pragma once

#include <cstdint>
#include <string_view>

#include "cpu/kernels.h"
#include "packmul/ops.h"
#include "tensor/geometry.h"

namespace packmul::detail::cpu {

/// Which axis of the held matrix a product sums over.
enum class Direction : uint8_t {
  kAlongGroups,   ///< Its columns: `linear`, for the usual axis.
  kAcrossGroups,  ///< Its rows: `matmul`.
};

/// How a format maps onto a decoder.
struct Decoding {
  Decoder decoder;
  Tables tables;
  /// A table entry is `(number - zero) * unit`, where the number is a decoder's element or level.
  struct Line {
    float unit = 1;
    int zero = 0;
  };
  Line elements;
  Line levels;
};

const Decoding& decoding_of(const Format& format);

struct KernelPlan {
  const Kernels* kernels;
  const ExactKernels* exact;
  const FastKernels* fast;
  const Decoding* decoding;
  Direction direction;
  Precision precision;
  int span;
  /// Groups end inside spans, though at most one in each.
  bool ragged;
  /// A panel's scales can be decoded as vectors. If not, each row's are walked.
  bool vector_scales;
  Form form;
  /// Why it is slower than asked for, if it is.
  std::string_view note;

  /// Whether it is `fast`, with levels that are made by rounding decoded weights.
  bool rounds_weights() const {
    return precision == Precision::kFast &&
           (direction == Direction::kAcrossGroups || fast->expand == nullptr);
  }

  bool multiplies_packed(int64_t rows) const {
    const int most =
        precision == Precision::kFast ? fast->most_packed_rows : kernels->most_packed_exact_rows;
    return direction == Direction::kAlongGroups && !ragged && rows <= most;
  }
};

KernelPlan choose_plan(const Kernels& kernels, const Geometry& geometry, Direction direction,
                       Precision precision);

Plan describe(const KernelPlan& plan, int64_t rows);

}  // namespace packmul::detail::cpu
