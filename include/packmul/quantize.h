// Rounding floats into a format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "packmul/array.h"
#include "packmul/tensor.h"

namespace packmul {

/// An option that the chosen method has no use for is an error. Empty strings mean the default.
struct QuantizeOptions {
  /// Elements that share a scale, or `kWholeRow`. The last group may be short.
  std::optional<int64_t> group_size = std::nullopt;
  /// The axis that groups run along. With none, they run over the flattened tensor.
  std::optional<int> axis = -1;
  std::string method = {};
  /// Store a codebook format's scales in 8 bits.
  bool double_quant = false;
  /// How an MX scale is rounded. "ocp" and "torchao": floor, ceil, even, rceil.
  /// "brevitas": floor, ceil, round.
  std::string scale_rule = {};
  /// How "bitsandbytes" picks 8-bit codes: nearest, or grid as its CPU back end does.
  std::string rounding = {};
  /// NVFP4's scale for the whole tensor; 1 means none. By default it is computed.
  std::optional<float> tensor_scale = std::nullopt;
  /// The float type of an affine, integer or FP8 format's scales, in place of its own.
  std::optional<DType> scale_dtype = std::nullopt;
  /// Store an affine format's offsets as integer zero points, of as many bits as its codes.
  bool zero_point = false;
};

/// The methods that can round into `format`, its default first.
std::vector<std::string_view> methods(const Format& format);

/// Quantizes float32, float16 or bfloat16 values. NaN and Inf are errors, except in formats with
/// a NaN scale, where their group becomes NaN.
QuantizedTensor quantize(const ArrayView& w, std::string_view format,
                         const QuantizeOptions& options = {});

/// Rounds `x` to the values that `format` can hold. `out` has the shape and type of `x`.
/// A group that holds NaN or Inf becomes NaN.
void fake_quantize(const ArrayView& x, std::string_view format, const MutableArrayView& out,
                   const QuantizeOptions& options = {});

/// Brevitas stops the gradient of a clipped integer activation, but not of a clipped weight.
enum class Role : uint8_t { kWeight, kActivation };

/// The gradient of `fake_quantize` at `x`: Brevitas's own under that method, otherwise `grad`.
void fake_quantize_backward(const ArrayView& x, const ArrayView& grad, std::string_view format,
                            const MutableArrayView& out, const QuantizeOptions& options = {},
                            Role role = Role::kWeight);

}  // namespace packmul
