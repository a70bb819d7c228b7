// A format says what stored bits mean. Every one of them is
//
//     value = scale[group] * table[code] + offset[group]
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "packmul/kinds.h"

namespace packmul {

/// Formats of one family are rounded by the same methods.
enum class Family : uint8_t {
  kAffine,
  kInteger,
  kCodebook,
  kMx,
  kNvfp4,
  kFp8,
  kGgml,        ///< ggml's types that one rule rounds.
  kGgmlFitted,  ///< And those whose scales have to be looked for.
};

/// As a group size: one group for the whole axis.
inline constexpr int64_t kWholeRow = -1;

/// As a super-group: one for the whole tensor, whose multiplier is a float32.
inline constexpr int64_t kWholeTensor = -1;

/// As a super-group: one for each row, however long.
inline constexpr int64_t kEachRow = int64_t{1} << 56;

/// How each group's scale and offset are stored. Kernels read this, and never ask for a family.
struct Scales {
  ScaleType type = ScaleType::kFloat32;
  int bits = 0;  ///< Of an integer scale.
  /// How many groups share a *super scale*, which multiplies theirs: 0 for none, or `kWholeTensor`.
  /// They are neighbours in a row. Under `kDynamic8` they run on from row to row, and one more
  /// number, the tensor's, is added to every scale.
  int64_t super_group = 0;
  ScaleType super_type = ScaleType::kFloat32;
  Offset offset = Offset::kNone;
  int offset_bits = 0;  ///< Of a coded offset or a zero point.

  auto operator<=>(const Scales&) const = default;
};

struct Format {
  std::string name;
  Family family = Family::kAffine;
  Element element = Element::kUnsigned;
  int bits = 0;
  int exponent_bits = 0;
  int64_t default_group_size = 0;
  float largest = 0;               ///< The greatest finite entry of the table.
  std::array<float, 256> table{};  ///< The first 2^bits entries count.
  Scales scales = {};
  std::optional<Scales> double_quant = std::nullopt;  ///< What that option gives it instead.

  bool has_offset() const { return scales.offset != Offset::kNone; }
  bool has_nan_scale() const {
    return scales.type == ScaleType::kE8M0 || scales.type == ScaleType::kE4M3;
  }
  bool has_tensor_scale() const { return scales.super_group == kWholeTensor; }
};

std::span<const Format> formats();

/// Looks a format up by name, in any case. The error for an unknown name suggests a near one.
const Format& find_format(std::string_view name);

}  // namespace packmul
