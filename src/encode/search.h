// Our own method: looking for the scale and offset that suit a group best.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "encode/method.h"

namespace packmul::detail {

/// Under double quantization, the 256 scales that one group may have.
struct NestedScales {
  uint8_t code(float scale) const { return book->nearest((scale - offset) / second_level); }
  float scale(uint8_t code) const { return (*table)[code] * second_level + offset; }

  const Codebook* book;
  const Table* table;
  float second_level;
  float offset;
};

/// The multiples of a step that an integer of some bits can name.
struct Multiples {
  static Multiples of(float step, int bits, bool is_signed) {
    const auto count = static_cast<float>(1 << bits);
    return {step, is_signed ? -count / 2 : 0, (is_signed ? count / 2 : count) - 1};
  }

  /// A step of 0 gives `low`. This has no branches, so that loops over it vectorize.
  float count(float value) const {
    constexpr float kRounder = 1.5F * power_of_two(23);
    const float ratio = value / step;
    const float above = ratio > low ? ratio : low;
    return ((above < high ? above : high) + kRounder) - kRounder;
  }
  float nearest(float value) const { return count(value) * step; }
  /// In two's complement.
  uint8_t code(float value) const {
    return static_cast<uint8_t>(static_cast<int>(count(value)) & static_cast<int>(high - low));
  }

  float step;
  float low;
  float high;
};

/// What the scales that a group shares with others leave it to choose among.
struct Choices {
  std::optional<NestedScales> nested = std::nullopt;
  std::optional<Multiples> scales = std::nullopt;
  std::optional<Multiples> offsets = std::nullopt;
};

/// Improves on a group's `codes` and `stored` scaling, or leaves them. The result is storable as
/// is. Unless the encoding's importance was measured, the plain sum of squared errors never rises.
Scaling search(const Encoding& encoding, const Group& group, Scaling stored, uint8_t* codes,
               const Choices& choices = {});

/// Where a group's inputs are correlated, its errors e cost the sum of `weights * (F e)^2`.
struct Coupling {
  std::vector<float> weights;
  std::vector<float> feedback;  ///< F, [size, size]: lower triangular, with a unit diagonal.
  std::vector<float> ones;      ///< The sums of F's rows.
};

/// The scaling and `codes` that cost least, or nothing if the group is all zero or too large to
/// scale. `coupled` is F times the group's values.
std::optional<Scaling> search_coupled(const Encoding& encoding, const Group& group,
                                      std::span<const float> coupled, const Coupling& coupling,
                                      uint8_t* codes, const Choices& choices);

/// The scaling with the least plain squared error that a short search finds.
Scaling fit(const Encoding& encoding, const Group& group);

/// The nearest codes under `scaling`.
void round_under(const Encoding& encoding, const Group& group, Scaling scaling, uint8_t* codes);

}  // namespace packmul::detail
