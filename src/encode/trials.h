// Rounding a group under many scales and offsets at once, one in each lane of a vector. Lanes never
// mix and every sum runs in the order of the values, so the width of the CPU's vectors can't show.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <type_traits>
#include <vector>

#include "encode/elements.h"
#include "encode/entries.h"
#include "encode/search.h"

namespace packmul::detail {

constexpr int kTrialLanes = 16;
using Lanes = std::array<float, kTrialLanes>;

/// A long table is looked up in one lane at a time, and has little to gain, so it uses only some.
template <class Entries>
constexpr int kTrials = std::is_same_v<Entries, ListedEntries<256>> ? 6 : kTrialLanes;

struct Trials {
  Lanes scales{};
  Lanes offsets{};
  Lanes errors{};
};

/// What least squares needs: weighted sums over the group, of entries `q` and residuals `r`.
/// They are of residuals, not of values, because at 8 bits the difference would be lost.
struct Sums {
  /// `one` is what an offset of 1 adds to this value.
  template <bool kHasOffset>
  PACKMUL_INLINE void add(int t, float weight, float one, float entry, float residual) {
    if constexpr (kHasOffset) {
      q[t] += (weight * one) * entry;
      r[t] += (weight * one) * residual;
    }
    qq[t] += (weight * entry) * entry;
    qr[t] += (weight * entry) * residual;
    rr[t] += (weight * residual) * residual;
  }

  float total = 0;
  Lanes q{};
  Lanes r{};
  Lanes qq{};
  Lanes qr{};
  Lanes rr{};
};

PACKMUL_INLINE Lanes inverses_of(const Lanes& scales) {
  Lanes inverses;
  for (int t = 0; t < kTrialLanes; ++t) inverses[t] = 1 / scales[t];
  return inverses;
}

/// Takes each value to its nearest entry.
struct NearestRounding {
  template <bool kHasOffset, class Entries>
  PACKMUL_INLINE Sums round(const Entries& entries, const Lanes& scales, const Lanes& offsets) {
    const Lanes inverses = inverses_of(scales);
    Sums sums;
    for (size_t i = 0; i < weights.size(); ++i) {
      const float value = values[i];
      const float weight = weights[i];
      sums.total += weight;
#pragma GCC unroll 4  // fewer than all, or GCC unrolls them before it can vectorize them
      for (int t = 0; t < kTrials<Entries>; ++t) {
        const float shifted = kHasOffset ? value - offsets[t] : value;
        const float entry = entries.entry(shifted * inverses[t]);
        sums.add<kHasOffset>(t, weight, 1, entry, shifted - entry * scales[t]);
      }
    }
    return sums;
  }

  template <class Entries>
  void judged(const Entries& /*entries*/, const Trials& /*trials*/) {}

  std::span<const float> values;
  std::span<const float> weights;
};

/// Takes each value to the entry that best makes up for the errors of those before it. Another
/// scale would choose quite other entries, so this keeps the codes of the best trial.
class FedRounding {
 public:
  FedRounding(const Coupling& coupling, std::span<const float> coupled, uint8_t* codes)
      : coupling_(coupling), coupled_(coupled), codes_(codes), chosen_(coupled.size()) {}

  template <bool kHasOffset, class Entries>
  PACKMUL_INLINE Sums round(const Entries& entries, const Lanes& scales, const Lanes& offsets) {
    const Lanes inverses = inverses_of(scales);
    Sums sums;
    for (int64_t i = 0; i < std::ssize(chosen_); ++i) {
      const Lanes fed = fed_to(i);
      const float value = coupled_[i];
      const float weight = coupling_.weights[i];
      const float one = coupling_.ones[i];
      sums.total += (weight * one) * one;
      Lanes chosen{};
#pragma GCC unroll 4
      for (int t = 0; t < kTrials<Entries>; ++t) {
        const float shifted = (kHasOffset ? value - offsets[t] * one : value) - fed[t] * scales[t];
        chosen[t] = entries.entry(shifted * inverses[t]);
        sums.add<kHasOffset>(t, weight, one, chosen[t] + fed[t], shifted - chosen[t] * scales[t]);
      }
      chosen_[i] = chosen;
    }
    return sums;
  }

  /// Is told what the entries of the last `round` came to, once their scales were refitted.
  template <class Entries>
  void judged(const Entries& entries, const Trials& trials) {
    const float* errors = trials.errors.data();
    const auto lane = std::min_element(errors, errors + kTrials<Entries>) - errors;
    if (!(errors[lane] < least_)) return;
    least_ = errors[lane];
    best = {trials.scales[lane], trials.offsets[lane]};
    std::transform(chosen_.begin(), chosen_.end(), codes_,
                   [&](const Lanes& chosen) { return entries.code(chosen[lane]); });
  }

  std::optional<Scaling> best;

 private:
  // Several sums take turns, so that none waits for its own last addition.
  PACKMUL_INLINE Lanes fed_to(int64_t column) const {
    constexpr int kChains = 4;
    const float* shares = &coupling_.feedback[column * chosen_.size()];
    std::array<Lanes, kChains> sums{};
    const auto add = [&](Lanes& sum, int64_t i) PACKMUL_INLINE_LAMBDA {
      const float share = shares[i];
      const Lanes& chosen = chosen_[i];
#pragma GCC unroll 4
      for (int t = 0; t < kTrialLanes; ++t) sum[t] += share * chosen[t];
    };
    int64_t i = 0;
    for (; i + kChains <= column; i += kChains) {
      PACKMUL_UNROLLED for (int k = 0; k < kChains; ++k) add(sums[k], i + k);
    }
    for (; i < column; ++i) add(sums[0], i);
    Lanes fed;
    for (int t = 0; t < kTrialLanes; ++t) {
      fed[t] = (sums[0][t] + sums[1][t]) + (sums[2][t] + sums[3][t]);
    }
    return fed;
  }

  const Coupling& coupling_;
  std::span<const float> coupled_;
  uint8_t* codes_;
  std::vector<Lanes> chosen_;
  float least_ = kInfinity;
};

}  // namespace packmul::detail
