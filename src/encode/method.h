// A method rounds one group of floats into a format. Those named after a tool follow its order of
// float32 operations exactly, so a division is never a multiplication here, nor the reverse.
//
// Their source is also compiled for the GPU, against cuda/kernel/encoding.h instead of this.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "encode/importance.h"
#include "encode/scale_rule.h"
#include "format/parts.h"
#include "packmul/quantize.h"

namespace packmul::detail {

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

struct Encoding;

/// Gives the scale and offset before they are narrowed to their stored type. The scale leaves out
/// any tensor scale.
using Encoder = Scaling(const Encoding& encoding, const Group& group, uint8_t* codes);

/// An encoder, and if it can be compiled for a GPU, its name and its file in this folder.
struct NamedEncoder {
  Encoder* function = nullptr;
  std::string_view name = {};
  std::string_view file = {};
};

struct GroupRange {
  int64_t begin;
  int64_t end;
};

/// Learns what it needs to know of a whole tensor, which is on the CPU.
using Prepare = Importance(const Spec& spec, const ArrayView& w);
/// Turns the gradient of a group's simulated values into that of the group, in place.
using Backward = void(const Encoding& encoding, const Group& group, Role role, uint8_t* codes,
                      float* gradient);
/// Improves some groups of `parts`, within its tensor-wide and super scales.
using Refine = void(const Encoding& encoding, const ArrayView& w, GroupRange groups, Parts& parts);

/// All but the encoder are hooks that a method may go without.
struct Method {
  Family family;
  std::string_view name;
  NamedEncoder encoder;
  std::vector<std::string_view> scale_rules = {};
  bool takes_rounding = false;
  Prepare* prepare = nullptr;
  /// For fake quantization, if that may use scales that the format can't hold.
  NamedEncoder simulate = {};
  /// Without one, the gradient passes straight through.
  Backward* backward = nullptr;
  /// With one, double quantization and calibration start from the default method, and call this.
  Refine* refine = nullptr;

  const NamedEncoder& simulating() const {
    return simulate.function != nullptr ? simulate : encoder;
  }
};

/// All that an encoder may depend on besides its group.
struct Encoding {
  Spec spec;
  const Method* method = nullptr;
  const Method* default_method = nullptr;  ///< The format's, which `search` starts from.
  ScaleRule scale_rule = ScaleRule::kFloor;
  bool grid_rounding = false;
  /// Whether a group with NaN or Inf gets a NaN scale, rather than being an error.
  bool allows_nan = false;
  Constants constants;
  const Codebook* codebook = nullptr;
  Importance importance = {};  ///< Empty until `prepared_for` fills it.

  const Format& format() const { return *spec.format; }
  /// A copy, with what the method's `prepare` learns from `w`.
  Encoding prepared_for(const ArrayView& w) const;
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
Encoder encode_ggml;
Encoder encode_minmax;
Encoder encode_fitted;

const Codebook& codebook_of(const Format& format);

/// The spec of a codebook format after double quantization, and how its scales are rounded then.
Spec with_nested_scales(Spec spec);
Encoding nested_encoding(const Encoding& outer, const ArrayView& scales);

/// Replaces the float32 scales of `parts` by 8-bit ones: bitsandbytes' double quantization.
void nest_scales(const Encoding& encoding, Parts& parts);

}  // namespace packmul::detail
