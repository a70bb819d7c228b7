// Walking a tensor's groups of floats, and measuring them.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <string_view>
#include <vector>

#include "base/check.h"
#include "base/threads.h"
#include "encode/method.h"

namespace packmul::detail {

/// The extremes of some values. If one of them is NaN or Inf, `amax` is NaN.
Group measure(std::span<const float> values);

inline bool is_finite(const Group& group) { return !std::isnan(group.amax); }

/// One group, with room for its results.
struct Work {
  int64_t index;
  Slice slice;
  Group group;
  uint8_t* codes;
  float* floats;
};

/// The scale and offset as they will be read back. An offset that is to be a zero point is whole
/// steps already.
inline Scaling as_stored(const Spec& spec, Scaling scaling) {
  const DType type = spec.scale_dtype();
  const bool whole = spec.scales.offset == Offset::kZeroPoint;
  return {round_to(type, scaling.scale), whole ? scaling.offset : round_to(type, scaling.offset)};
}

/// The same, but it throws if one overflows its type.
Scaling narrow(std::string_view op, const Spec& spec, const Work& work, Scaling scaling);

/// Calls `visit(work)` for each of `groups`, in parallel.
template <class Visit>
void for_each_group(const Spec& spec, const ArrayView& w, GroupRange groups, const Visit& visit) {
  const Grouping grouping(spec);
  const int64_t longest = std::min(grouping.size, grouping.length);
  parallel_ranges(groups.end - groups.begin, longest, [&](int64_t begin, int64_t end) {
    std::vector<float> values(longest);
    std::vector<float> floats(longest);
    std::vector<uint8_t> codes(longest);
    Slice slice;
    int64_t left_in_line = 0;
    for (int64_t index = groups.begin + begin; index < groups.begin + end; ++index) {
      // Finding a group takes divisions, which stepping along a contiguous line avoids.
      if (left_in_line > 0) {
        slice = {slice.first + slice.count, std::min(longest, left_in_line)};
        left_in_line -= slice.count;
      } else {
        slice = grouping.elements(index);
        if (slice.stride == 1) {
          left_in_line = grouping.length - slice.first % grouping.length - slice.count;
        }
      }
      read_floats(w.data, w.dtype, slice, values.data());
      Group group = measure(std::span(values).first(slice.count));
      group.first = slice.first;
      visit(Work{index, slice, group, codes.data(), floats.data()});
    }
  });
}

template <class Visit>
void for_each_group(const Spec& spec, const ArrayView& w, const Visit& visit) {
  for_each_group(spec, w, {0, Grouping(spec).count()}, visit);
}

}  // namespace packmul::detail
