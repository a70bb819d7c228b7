// A method rounds one group of floats into a format. Those named after a tool follow its order of
// float32 operations exactly, so a division is never a multiplication here, nor the reverse.
//
// Their source is also compiled for the GPU, against cuda/kernel/encoding.h instead of this.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "encode/importance.h"
#include "format/parts.h"
#include "packmul/quantize.h"

namespace packmul::detail {

enum class ScaleRule : uint8_t { kFloor, kCeil, kEven, kRceil, kRound };

/// A table in ascending order, for finding the nearest entry.
struct Codebook {
  explicit Codebook(const Format& format);

  /// The position in ascending order of the entry nearest to `value`.
  uint8_t nearest(float value) const {
    const int rank = ranks[bits_of(value) >> 16];
    return static_cast<uint8_t>(rank + (midpoints[rank] < value ? 1 : 0));
  }

  int size;
  std::array<uint8_t, 256> codes{};
  std::array<float, 256> midpoints{};  ///< Between neighbours, then infinite.
  /// By a float's top 16 bits, how many midpoints are below all such floats. No table is so fine
  /// that two midpoints share those bits, which leaves one comparison to make.
  std::array<uint8_t, 1 << 16> ranks{};
};

struct Group {
  std::span<const float> values;  ///< All finite.
  float low;
  float high;
  float amax;
  int64_t first = 0;  ///< The position in its tensor of the first value.

  int64_t size() const { return std::ssize(values); }
};

/// A group's scale and offset as numbers, before they are narrowed to their stored type.
/// For NVFP4 the scale leaves out the tensor scale.
struct Scaling {
  float scale;
  float offset = 0;
};

struct Encoding;

using Encoder = Scaling(const Encoding& encoding, const Group& group, uint8_t* codes);

/// All that an encoder may depend on besides its group.
struct Encoding {
  Spec spec;
  Encoder* encoder = nullptr;
  /// That of the format's default method, which `search` starts from.
  Encoder* default_encoder = nullptr;
  ScaleRule scale_rule = ScaleRule::kFloor;
  bool grid_rounding = false;
  /// Whether a group with NaN or Inf gets a NaN scale, rather than being an error.
  bool allows_nan = false;
  Constants constants;
  const Codebook* codebook = nullptr;
  Importance importance = {};  ///< For `search`, and empty until `informed_by` fills it.

  const Format& format() const { return *spec.format; }
  /// Rounds to the input's type, for tools that compute in it.
  float narrow(float value) const { return round_to(spec.dtype, value); }
};

/// Checks the options, chooses the encoder, and takes the statistics of the whole tensor.
Encoding make_encoding(std::string_view op, const ArrayView& w, std::string_view format,
                       const QuantizeOptions& options);

Encoder encode_affine_mlx;
Encoder encode_affine_metal;
Encoder encode_affine_torchao;
Encoder encode_absmax;
Encoder encode_aqt;
Encoder encode_codebook;
Encoder encode_mx_ocp;
Encoder encode_mx_mlx;
Encoder encode_nvfp4_torchao;
Encoder encode_nvfp4_mlx;
Encoder encode_brevitas;
Encoder encode_search;

const Codebook& codebook_of(const Format& format);

/// The spec of a codebook format after double quantization, and how its scales are rounded then.
Spec with_nested_scales(Spec spec);
Encoding nested_encoding(const Encoding& outer, const ArrayView& scales);

/// Replaces the float32 scales of `parts` by 8-bit ones: bitsandbytes' double quantization.
void nest_scales(const Encoding& encoding, Parts& parts);

}  // namespace packmul::detail
