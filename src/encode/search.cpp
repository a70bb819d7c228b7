// Each lane of a vector tries one scale and offset on the whole group: it rounds the values, refits
// the two by least squares, and narrows them to their stored type.
#include "encode/search.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>
#include <vector>

#include "encode/elements.h"
#include "encode/entries.h"
#include "encode/groups.h"
#include "encode/trials.h"

namespace packmul::detail {
namespace {

constexpr int kLanes = kTrialLanes;

struct Problem {
  const Encoding& encoding;
  const Group& group;
  std::span<const float> weights;
  const Choices& choices;
  bool brief = false;
};

// Rounds scales or offsets to the nearest that can be stored.
PACKMUL_INLINE void narrow(const Problem& problem, Lanes& lanes) {
  const auto each = [&](auto nearest) PACKMUL_INLINE_LAMBDA {
    for (float& value : lanes) value = nearest(value);
  };
  if (const auto& nested = problem.choices.nested) {
    each([&](float v) { return nested->scale(nested->code(v)); });
    return;
  }
  if (const auto& multiples = problem.choices.scales) {
    each([own = *multiples](float v) { return own.nearest(v); });
    return;
  }
  switch (problem.encoding.spec.scales.type) {
    case ScaleType::kFloat16: each([](float v) { return from_f16(to_f16(v)); }); break;
    case ScaleType::kBFloat16: each([](float v) { return from_bf16(to_bf16(v)); }); break;
    case ScaleType::kE8M0:
      each([](float v) { return power_of_two(std::min(exponent_of(v * (4.0F / 3)), 127)); });
      break;
    case ScaleType::kE4M3:
      each([](float v) { return kFloat8.decode(kFloat8.encode(std::abs(v), kLargestE4M3)); });
      break;
    default: break;
  }
}

PACKMUL_INLINE void narrow_offsets(const Problem& problem, Trials& trials) {
  const Scales& declared = problem.encoding.spec.scales;
  if (const auto& multiples = problem.choices.offsets) {
    const Multiples own = *multiples;
    for (float& offset : trials.offsets) offset = own.nearest(offset);
  } else if (declared.offset == Offset::kZeroPoint) {
    for (int t = 0; t < kLanes; ++t) {
      const auto zeros = Multiples::of(-trials.scales[t], declared.offset_bits, false);
      trials.offsets[t] = zeros.nearest(trials.offsets[t]);
    }
  } else if (problem.encoding.format().scales.offset == Offset::kCoded) {
    for (float& offset : trials.offsets) offset = offset < 0 ? offset : 0;  // before they are coded
  } else {
    narrow(problem, trials.offsets);
  }
}

// One step of Lloyd's method. The errors are those of the new scales with the old scales' codes.
template <bool kHasOffset, class Entries, class Rounding>
PACKMUL_ALSO_FOR_AVX2 Trials refit(const Problem& problem, Entries entries, Rounding& rounding,
                                   Trials from) {
  const float unit = problem.encoding.constants.tensor_scale;
  narrow(problem, from.scales);
  if constexpr (kHasOffset) narrow_offsets(problem, from);
  Lanes scales;
  for (int t = 0; t < kLanes; ++t) scales[t] = from.scales[t] * unit;
  const auto [total, q, r, qq, qr, rr] =
      rounding.template round<kHasOffset>(entries, scales, from.offsets);

  Trials to;
  for (int t = 0; t < kLanes; ++t) {
    const float mean = q[t] / total;
    const float spread = qq[t] - mean * q[t];
    const float change = (qr[t] - mean * r[t]) / spread;
    to.scales[t] = from.scales[t] + (spread > 1e-5F * qq[t] ? change / unit : 0);
  }
  narrow(problem, to.scales);
  if constexpr (kHasOffset) {
    for (int t = 0; t < kLanes; ++t) {
      to.offsets[t] = from.offsets[t] + (r[t] - (to.scales[t] - scales[t]) * q[t]) / total;
    }
    narrow_offsets(problem, to);
    if (problem.encoding.format().scales.offset == Offset::kCoded) {
      // An offset that could not go where it should leaves the scale more to do.
      for (int t = 0; t < kLanes; ++t) {
        const float change = (qr[t] - (to.offsets[t] - from.offsets[t]) * q[t]) / qq[t];
        to.scales[t] = qq[t] > 0 ? scales[t] + change : to.scales[t];
      }
      narrow(problem, to.scales);
    }
  }
  for (int t = 0; t < kLanes; ++t) {
    const float ds = to.scales[t] * unit - scales[t];
    const float db = to.offsets[t] - from.offsets[t];
    const float error =
        rr[t] + ds * (ds * qq[t] - 2 * qr[t]) + db * (db * total + 2 * (ds * q[t] - r[t]));
    to.errors[t] = error < kInfinity ? error : kInfinity;
  }
  rounding.judged(entries, to);
  return to;
}

void keep_better(Trials& best, const Trials& next) {
  for (int t = 0; t < kLanes; ++t) {
    const bool better = next.errors[t] < best.errors[t];
    best.scales[t] = better ? next.scales[t] : best.scales[t];
    best.offsets[t] = better ? next.offsets[t] : best.offsets[t];
    best.errors[t] = better ? next.errors[t] : best.errors[t];
  }
}

// A longer group has rarer extremes, and gains from clipping more of them. For 64 values this is 1.
float steps_worth_clipping(const Group& group) {
  return static_cast<float>(std::bit_width(group.values.size())) / 7;
}

// Where to look. Each round starts a trial in each lane, which then polishes its best one.
struct Sweep {
  int rounds = 1;
  int polishes = 0;
  /// Without offsets, multiples of the scale that puts the largest magnitude on the largest entry.
  float least = 1;
  float most = 1;
  /// Where a table is lopsided about zero, a negative scale is as good as a second table.
  bool both_signs = false;
};

Sweep sweep_for(const Problem& problem) {
  const Format& format = problem.encoding.format();
  const float top = format.largest;
  // A float's entries are closer together below its last binade, so its scale may gain by growing.
  const float clipped = top / (top + 2.5F * steps_worth_clipping(problem.group));
  const Sweep integers{problem.brief ? 2 : 4, 1, clipped, 1 + 0.5F / (top + 1), true};
  switch (format.family) {
    case Family::kAffine: return {4, 1};
    case Family::kInteger: return integers;
    case Family::kGgml:
    case Family::kGgmlFitted:
      if (format.element == Element::kListed) return {2, 1, 0.8F, 1.25F, true};
      return format.has_offset() ? Sweep{4, 1} : integers;
    case Family::kMx: return {1, 0, 0.5F, 2};
    case Family::kNvfp4: return {1, 0, 0.75F, 1.7F};
    case Family::kFp8: return {2, 0, 1, 2};
    case Family::kCodebook: break;
  }
  if (format.bits == 8) return {1, 0, 0.97F, 1.03F};
  if (format.name == "fp4") return {2, 0, 0.75F, 1.7F};
  return {2, 0, 0.8F, 1.55F, !problem.choices.nested};  // nested scales lie around their mean
}

// Over four rounds, each end of the grid takes 8 places, from half a step outside the values to
// most of a step inside. A lane's rounds lie far apart, so that neighbours don't compete for it.
Trials affine_starts(const Problem& problem, int round) {
  const Group& group = problem.group;
  const float steps = problem.encoding.format().largest;
  // Coded offsets and zero points keep 0.0 within the grid.
  const Offset kind = problem.encoding.format().scales.offset == Offset::kCoded
                          ? Offset::kCoded
                          : problem.encoding.spec.scales.offset;
  const float low = kind == Offset::kFloat ? group.low : std::min(group.low, 0.0F);
  const float range = (kind == Offset::kZeroPoint ? std::max(group.high, 0.0F) : group.high) - low;
  const float reach = range * std::min(steps_worth_clipping(group) / steps, 0.4F);
  const auto inward = [=](int place) { return reach * (static_cast<float>(place) - 2.7F) / 5.4F; };
  Trials trials;
  for (int t = 0; t < kLanes; ++t) {
    const float below = inward(t % 4 + round % 2 * 4);
    const float above = inward(t / 4 + round / 2 * 4);
    trials.scales[t] = (range - below - above) / steps;
    trials.offsets[t] = low + below;
  }
  return trials;
}

Trials scale_starts(const Problem& problem, const Sweep& sweep, int lanes, int round) {
  const Encoding& encoding = problem.encoding;
  const int per_sign = sweep.both_signs ? sweep.rounds / 2 : sweep.rounds;
  const float peak = round < per_sign ? problem.group.amax : -problem.group.amax;
  const float full = peak / encoding.format().largest / encoding.constants.tensor_scale;
  const float pace = (sweep.most - sweep.least) / static_cast<float>(per_sign * lanes - 1);
  const int first = round % per_sign * lanes;
  Trials trials;
  for (int t = 0; t < kLanes; ++t) {
    trials.scales[t] = full * (sweep.least + pace * static_cast<float>(first + t));
  }
  return trials;
}

template <bool kHasOffset, class Entries, class Rounding>
Scaling best_scaling(const Problem& problem, const Entries& entries, Rounding& rounding) {
  const Sweep sweep = sweep_for(problem);
  const auto attempt = [&](int round) {
    return refit<kHasOffset>(problem, entries, rounding,
                             kHasOffset ? affine_starts(problem, round)
                                        : scale_starts(problem, sweep, kTrials<Entries>, round));
  };
  Trials best = attempt(0);
  for (int round = 1; round < sweep.rounds; ++round) keep_better(best, attempt(round));
  for (int i = 0; i < sweep.polishes; ++i) {
    keep_better(best, refit<kHasOffset>(problem, entries, rounding, best));
  }
  const float* errors = best.errors.data();
  const auto lane = std::min_element(errors, errors + kTrials<Entries>) - errors;
  return {best.scales[lane], best.offsets[lane]};
}

// Sums of squared errors, from the decoder's own arithmetic.
struct Errors {
  double weighted = 0;
  double plain = 0;
  double narrowed = 0;  ///< Plain, once the values are rounded to the tensor's type.
};

float as_output(const Encoding& encoding, float decoded) {
  const float narrowed = encoding.narrow(decoded);
  if (!std::isinf(narrowed)) return narrowed;
  float saturated = decoded;
  saturate(encoding.spec.dtype, &saturated, 1);
  return saturated;
}

Errors errors_of(const Problem& problem, Scaling scaling, const uint8_t* codes) {
  const Encoding& encoding = problem.encoding;
  const Format& format = encoding.format();
  const float scale = scaling.scale * encoding.constants.tensor_scale;
  Errors errors;
  for (size_t i = 0; i < problem.weights.size(); ++i) {
    const float decoded = format.table[codes[i]] * scale + scaling.offset;
    const double error = double{decoded} - problem.group.values[i];
    const double narrowed = double{as_output(encoding, decoded)} - problem.group.values[i];
    errors.weighted += problem.weights[i] * (error * error);
    errors.plain += error * error;
    errors.narrowed += narrowed * narrowed;
  }
  return errors;
}

// A weight that stands far out of its group was put there for a reason, and should not be clipped.
// In SmolLM2-135M and GPT-2, errors cost 3 times the usual at 3 to 4 times the group's RMS, and
// over 10 times beyond.
void favour_outliers(const Group& group, std::span<float> weights) {
  float squares = 0;
  for (const float value : group.values) squares += value * value;
  if (!std::isnormal(squares)) return;
  const float inverse = 1 / std::sqrt(squares / static_cast<float>(weights.size()));
  for (size_t i = 0; i < weights.size(); ++i) {
    const float excess = std::abs(group.values[i]) * inverse - 2.8F;
    weights[i] += excess > 0 ? 6 * excess * excess : 0;
  }
}

template <class Rounding>
Scaling best_scaling(const Problem& problem, Rounding& rounding) {
  return with_entries(problem.encoding, [&]<class Entries>(const Entries entries) {
    if constexpr (std::is_same_v<Entries, IntegerEntries>) {
      if (problem.encoding.format().has_offset()) {
        return best_scaling<true>(problem, entries, rounding);
      }
    }
    return best_scaling<false>(problem, entries, rounding);
  });
}

Scaling best_scaling(const Problem& problem) {
  NearestRounding rounding{problem.group.values, problem.weights};
  return best_scaling(problem, rounding);
}

}  // namespace

Scaling search(const Encoding& encoding, const Group& group, Scaling stored, uint8_t* codes,
               const Choices& choices) {
  // A scale that overflowed is the caller's to report.
  if (group.amax == 0 || std::isinf(stored.scale) || std::isinf(stored.offset)) return stored;
  const Importance& importance = encoding.importance;
  std::vector<float> weights(group.values.size(), 1);
  if (!importance.columns.empty()) {
    importance.read({group.first, std::ssize(weights)}, weights.data());
  }
  if (!importance.measured) favour_outliers(group, weights);
  const Problem problem{encoding, group, weights, choices};

  constexpr int kAttempts = 3;
  std::vector<uint8_t> new_codes(weights.size());
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const Scaling found = best_scaling(problem);
    round_under(encoding, group, found, new_codes.data());
    const Errors before = errors_of(problem, stored, codes);
    const Errors after = errors_of(problem, found, new_codes.data());
    if (!(after.weighted < before.weighted)) break;
    if (importance.measured || (after.plain <= before.plain && after.narrowed <= before.narrowed)) {
      std::copy(new_codes.begin(), new_codes.end(), codes);
      return found;
    }
    // The guess asked too much of the other values.
    for (float& weight : weights) weight = std::sqrt(weight);
  }
  return stored;
}

std::optional<Scaling> search_coupled(const Encoding& encoding, const Group& group,
                                      std::span<const float> coupled, const Coupling& coupling,
                                      uint8_t* codes, const Choices& choices) {
  if (!(group.amax > 0)) return std::nullopt;
  FedRounding rounding(coupling, coupled, codes);
  best_scaling({encoding, group, coupling.weights, choices}, rounding);
  return rounding.best;
}

Scaling fit(const Encoding& encoding, const Group& group) {
  if (group.amax == 0) return {0};
  const std::vector<float> weights(group.values.size(), 1);
  const Scaling found = best_scaling({encoding, group, weights, {}, true});
  if (!std::isnan(found.scale + found.offset)) return found;
  return {group.amax / encoding.format().largest};  // every trial overflowed, and so will this
}

void round_under(const Encoding& encoding, const Group& group, Scaling scaling, uint8_t* codes) {
  const float inverse = 1 / (scaling.scale * encoding.constants.tensor_scale);
  with_entries(encoding, [&](const auto entries) {
    std::transform(group.values.begin(), group.values.end(), codes,
                   [=](float w) { return entries.code((w - scaling.offset) * inverse); });
  });
}

Scaling encode_fitted(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Scaling found = fit(encoding, group);
  round_under(encoding, group, found, codes);
  return found;
}

Scaling encode_search(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Scaling usual = encoding.default_method->encoder.function(encoding, group, codes);
  return search(encoding, group, as_stored(encoding.spec, usual), codes);
}

}  // namespace packmul::detail
