#pragma once

#include "format/narrow_floats.h"

namespace packmul::detail {

/// NVFP4's largest value before the tensor scale: E4M3's times E2M1's.
inline constexpr float kNvfp4Range = kLargestE4M3 * 6;

/// The numbers that a tensor has only one of.
struct Constants {
  /// NVFP4: multiplies every scale.
  float tensor_scale = 1;
  /// The same as MLX records it, `kNvfp4Range` times larger. Division loses its last bit.
  float tensor_range = kNvfp4Range;
  /// Double quantization: added to every scale.
  float nested_offset = 0;
};

}  // namespace packmul::detail
