// Running a method over every group of a tensor.
#pragma once

#include <cmath>
#include <span>

#include "base/check.h"
#include "base/threads.h"
#include "encode/method.h"

namespace packmul::detail {

/// The extremes of some values. If one of them is NaN or Inf, `amax` is NaN.
Group measure(std::span<const float> values);

inline bool is_finite(const Group& group) { return !std::isnan(group.amax); }

/// The encoding with what its method wants to know of the whole tensor, which must be on the CPU.
Encoding informed_by(const ArrayView& w, Encoding encoding);

/// Codes and scales for all of `w`, before any double quantization.
Parts encode(const Encoding& given, const ArrayView& w);

/// What `search` starts from: the result of the format's default method.
Parts encode_by_default(const Encoding& encoding, const ArrayView& w, bool double_quant);

struct GroupRange {
  int64_t begin;
  int64_t end;
};

/// Searches for better scales and codes for some groups of `parts`, within its tensor-wide and
/// second-level scales.
void improve(const Encoding& encoding, const ArrayView& w, GroupRange groups, Parts& parts);

/// The values that `x` would decode to. `out` has its type and shape.
void simulate(const Encoding& given, const ArrayView& x, void* out);

/// The gradient of `simulate`. `grad` and `out` have the type and shape of `x`.
void simulate_backward(const Encoding& encoding, const ArrayView& x, const void* grad, Role role,
                       void* out);

}  // namespace packmul::detail
