// Everything about a quantized tensor but its numbers.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "format/floats.h"
#include "packmul/array.h"
#include "packmul/format.h"

namespace packmul::detail {

/// The arrays that a tensor may have besides its codes.
enum class Field : uint8_t { kScales, kOffsets, kSuperScales, kSuperOffsets };

inline constexpr std::array kFields{Field::kScales, Field::kOffsets, Field::kSuperScales,
                                    Field::kSuperOffsets};

inline bool is_super(Field field) { return field >= Field::kSuperScales; }

/// What one of those holds.
struct Numbers {
  DType dtype = DType::kFloat32;  ///< In `Parts` and in files: a float type, or uint8 for codes.
  int bits = 0;                   ///< From `stored_bits`.
  Shape shape = {0};
};

struct Spec {
  const Format* format = nullptr;
  Shape shape;
  DType dtype = DType::kFloat32;
  int64_t group_size = 1;
  std::optional<int> axis;  ///< From 0. With none, groups run over the flattened tensor.
  /// The format's, or those of its `double_quant`, and never `kLikeTensor`.
  Scales scales = {};
  /// Whether the tensor came with a 256-entry table, for codes or for nested scales, that differs
  /// from ours. bitsandbytes' has changed in the last place between releases.
  bool own_table = false;
  bool own_nested_table = false;
  /// If not 0, a group's columns are not neighbours, as under GPTQ's act-order. Each *section* of
  /// so many rows then holds its columns in an order of its own, in which they are.
  int64_t section_rows = 0;

  bool operator==(const Spec&) const = default;

  /// Whether it is double-quantized.
  bool is_nested() const { return scales.type == ScaleType::kDynamic8; }
  bool is_ordered() const { return section_rows > 0; }
  bool has_tensor_scale() const { return scales.super_group == kWholeTensor; }
  bool has_coded_scales() const {
    return scales.type == ScaleType::kUnsigned || scales.type == ScaleType::kSigned;
  }
  /// The tensor's shape with the count of sections for its rows, or {0} if it has none.
  Shape places_shape() const;
  DType scale_dtype() const;
  /// The tensor's shape with the count of groups on the axis, or just that count.
  Shape scale_shape() const;
  Numbers numbers(Field field) const;
};

/// How a field's numbers are stored, if there are any.
std::optional<ScaleType> type_of(const Scales& scales, Field field);

/// The bits that each number of a field really takes, or 0 if there are none.
int stored_bits(const Scales& scales, Field field);

/// The scale type of a float type. Any other is an error.
ScaleType scale_type_of(std::string_view op, DType dtype);

/// Gives `spec` its format's double quantization, in super-groups of `size`.
void nest(std::string_view op, Spec& spec, int64_t size);

/// Gives `spec` scales of a float type. Only some formats have a choice.
void set_scale_dtype(std::string_view op, Spec& spec, DType dtype);

/// Gives an affine `spec` integer zero points for its offsets.
void set_zero_points(std::string_view op, Spec& spec);

/// Gives each row of `spec` a tensor scale of its own.
void set_row_scales(std::string_view op, Spec& spec);

/// A spec with the format's usual scales. It resolves a negative axis, `kWholeRow` and defaults.
Spec make_spec(std::string_view op, const Format& format, Shape shape, DType dtype,
               std::optional<int64_t> group_size, std::optional<int> axis);

/// Throws unless the fields make sense together.
void validate(std::string_view op, const Spec& spec);

/// Where the groups lie. The tensor is seen as [outer, length, inner], with groups along `length`,
/// and its scales as [outer, per_line, inner].
struct Grouping {
  explicit Grouping(const Spec& spec);

  int64_t count() const { return outer * per_line * inner; }

  /// The elements of a group.
  Slice elements(int64_t group) const {
    const int64_t line = group / inner;
    const int64_t start = line % per_line * size;
    return {(line / per_line * length + start) * inner + group % inner,
            std::min(size, length - start), inner};
  }

  int64_t group_of(int64_t element) const {
    const int64_t position = element / inner;
    return (position / length * per_line + position % length / size) * inner + element % inner;
  }

  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
  int64_t size = 1;
  int64_t per_line = 1;
};

}  // namespace packmul::detail
