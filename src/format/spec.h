// Everything about a quantized tensor but its numbers.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "format/floats.h"
#include "packmul/array.h"
#include "packmul/format.h"

namespace packmul::detail {

/// How one scale is stored.
enum class ScaleType : uint8_t { kFloat32, kFloat16, kBFloat16, kE8M0, kE4M3, kNested };

struct Spec {
  const Format* format = nullptr;
  Shape shape;
  DType dtype = DType::kFloat32;
  int64_t group_size = 1;
  std::optional<int> axis;  ///< From 0. With none, groups run over the flattened tensor.
  /// The type of the stored scales and offsets: a float type, or uint8 for coded scales.
  DType scale_dtype = DType::kFloat32;
  /// Under double quantization, how many scales share a second-level scale; otherwise 0.
  int64_t nested_group_size = 0;
  /// Whether the tensor came with a 256-entry table, for codes or for nested scales, that differs
  /// from ours. bitsandbytes' has changed in the last place between releases.
  bool own_table = false;
  bool own_nested_table = false;

  bool operator==(const Spec&) const = default;

  ScaleType scale_type() const;
  /// The tensor's shape with the count of groups on the axis, or just that count.
  Shape scale_shape() const;
  int64_t nested_scale_count() const;
};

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
