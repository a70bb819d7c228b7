// A layout is how some tool names and arranges a quantized tensor's bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "packmul/array.h"
#include "packmul/tensor.h"

namespace packmul {

using Tensors = std::map<std::string, Array, std::less<>>;
using TensorViews = std::map<std::string, ArrayView, std::less<>>;

std::vector<std::string_view> layouts();

struct ExportOptions {
  /// "torchao": arrange MX and NVFP4 scales in NVIDIA's 128 x 4 tiles.
  bool swizzled_scales = false;
};

/// What the tensors don't say for themselves. Where they do, a value given here must agree.
struct ImportOptions {
  std::string format = {};
  std::optional<int64_t> group_size = std::nullopt;
  /// Needed where the last group is short.
  std::optional<Shape> shape = std::nullopt;
  /// What to dequantize to. By default the recorded type, or the scales', or float32.
  std::optional<DType> dtype = std::nullopt;
  bool swizzled_scales = false;
  /// "fp8" and "compressed-tensors": how many rows share a scale, where scales are of blocks.
  std::optional<int64_t> group_rows = std::nullopt;
};

/// Copies codes and scales, unchanged, into `layout`. Throws if it can't hold them.
Tensors to_tensors(const QuantizedTensor& q, std::string_view layout,
                   const ExportOptions& options = {});

/// The reverse. Every type, shape and length is checked, and the result keeps no reference.
QuantizedTensor from_tensors(std::string_view layout, const TensorViews& tensors,
                             const ImportOptions& options = {});

}  // namespace packmul
