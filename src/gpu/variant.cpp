#include "gpu/variant.h"

#include <array>

#include "base/check.h"

namespace packmul::detail::gpu {
namespace {

std::string_view type_name(ScaleType type) {
  // In the order of ScaleType.
  constexpr std::array<std::string_view, 8> kNames{"f32",  "f16",    "bf16", "e8m0",
                                                   "e4m3", "nested", "u",    "s"};
  return kNames.at(static_cast<size_t>(type));
}

// What the format's name does not say. Nothing for the commonest: float32 scales.
std::string suffix_for(const Scales& scales) {
  std::string name = scales.type == ScaleType::kFloat32 ? "" : concat("_", type_name(scales.type));
  if (scales.bits > 0) name += concat(scales.bits, "_", type_name(scales.super_type));
  if (scales.type == ScaleType::kE4M3 && scales.super_group > 0) name += "_rows";
  if (scales.offset_bits > 0) {
    name += concat(scales.offset == Offset::kCoded ? "_c" : "_z", scales.offset_bits);
  }
  return name;
}

}  // namespace

std::string_view kind_name(Kind kind) {
  // In the order of Kind.
  constexpr std::array<std::string_view, 15> kNames{
      "rows",   "tiles",  "bands",   "decode", "embedding",         "fragments",
      "stages", "finish", "reorder", "encode", "brevitas_gradient", "pack",
      "peak",   "mean",   "dense"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string Variant::name() const {
  const bool multiplies = kind == Kind::kRows || kind == Kind::kTiles || kind == Kind::kFragments ||
                          kind == Kind::kStages || kind == Kind::kDense;
  std::string name = concat("packmul_", kind == Kind::kEncode ? encoder : kind_name(kind));
  if (format != nullptr) name += concat("_", format->name, suffix_for(scales));
  if (ordered) name += "_ordered";
  if (multiplies) name += concat("_", dtype);
  if (rows > 0) name += concat("_r", rows, "_s", span);
  if (staging.threads > 0) {
    name += concat(staging.warpgroups ? "_g" : "_w", staging.threads, "x", staging.together,
                   staging.left_across ? "_l" : "", staging.right_across ? "_across" : "");
  }
  return name;
}

}  // namespace packmul::detail::gpu
