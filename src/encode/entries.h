// The entry of a format's table that is nearest to a number, for methods that are free to use every
// finite entry. `entry` has no branches, so that loops over it vectorize, and `code` agrees with
// it.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "base/unroll.h"
#include "encode/method.h"

namespace packmul::detail {

class IntegerEntries {
 public:
  explicit IntegerEntries(const Format& format)
      : step_(format.table[1]),
        low_(format.element == Element::kSigned ? -format.largest - step_ : 0),
        high_(format.largest),
        shift_(1.5F * power_of_two(23) * step_),
        mask_((1U << format.bits) - 1) {}

  float entry(float value) const { return shifted(value) - shift_; }
  uint8_t code(float value) const { return static_cast<uint8_t>(bits_of(shifted(value)) & mask_); }

 private:
  // The last place of the sum is one step.
  float shifted(float value) const {
    const float above = value > low_ ? value : low_;
    return (above < high_ ? above : high_) + shift_;
  }

  float step_;
  float low_;
  float high_;
  float shift_;
  uint32_t mask_;
};

class MinifloatEntries {
 public:
  explicit MinifloatEntries(const Format& format)
      : type_{format.exponent_bits, format.bits - 1 - format.exponent_bits},
        largest_(format.largest),
        smallest_normal_(type_.smallest_normal()),
        gain_(power_of_two(23 - type_.fraction_bits)) {}

  float entry(float value) const {
    const float magnitude = std::abs(value) < largest_ ? std::abs(value) : largest_;
    const float binade = from_bits(bits_of(magnitude) & kInfinityBits);
    const float shift = (binade > smallest_normal_ ? binade : smallest_normal_) * gain_;
    return std::copysign((magnitude + shift) - shift, value);
  }
  uint8_t code(float value) const { return static_cast<uint8_t>(type_.encode(value, largest_)); }

 private:
  Minifloat type_;
  float largest_;
  float smallest_normal_;
  float gain_;
};

template <int Size>
class ListedEntries {
 public:
  explicit ListedEntries(const Encoding& encoding)
      : book_(encoding.codebook), table_(encoding.format().table.data()) {
    for (int i = 0; i < kCompared; ++i) {
      midpoints_[i] = book_->midpoints[i];
      ascending_[i] = table_[book_->codes[i]];
    }
  }

  float entry(float value) const {
    if constexpr (kCompared == 0) {
      return table_[code(value)];
    } else {
      float found = ascending_[0];
      PACKMUL_UNROLLED for (int i = 1; i < kCompared; ++i) {
        const float next = ascending_[i];
        found = midpoints_[i - 1] < value ? next : found;
      }
      return found;
    }
  }
  uint8_t code(float value) const { return book_->codes[book_->nearest(value) & (Size - 1)]; }

 private:
  // A short table is quicker to compare with, whole, than to look up in.
  static constexpr int kCompared = Size <= 16 ? Size : 0;

  const Codebook* book_;
  const float* table_;
  std::array<float, kCompared> midpoints_{};
  std::array<float, kCompared> ascending_{};
};

template <class Visit>
auto with_entries(const Encoding& encoding, const Visit& visit) {
  const Format& format = encoding.format();
  switch (format.element) {
    case Element::kMinifloat: return visit(MinifloatEntries(format));
    case Element::kListed:
      return format.bits == 4 ? visit(ListedEntries<16>(encoding))
                              : visit(ListedEntries<256>(encoding));
    default: return visit(IntegerEntries(format));
  }
}

}  // namespace packmul::detail
