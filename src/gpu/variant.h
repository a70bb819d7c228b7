// Naming one compiled kernel, and making its source.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>

#include "encode/method.h"

namespace packmul::detail::gpu {

enum class Backend : uint8_t { kCuda, kMetal };

std::string_view backend_name(Backend backend);

/// Each is the file of that name under a kernel/ folder. Metal has the first five.
enum class Kind : uint8_t {
  kRows,
  kTiles,
  kBands,
  kDecode,
  kEmbedding,
  kFragments,
  kFinish,
  kEncode,
  kBrevitasGradient,
  kPack,
  kPeak,
  kMean,
  kDense,  ///< The vendor's matrix product, which has no source here.
};

std::string_view kind_name(Kind kind);

/// All that is fixed when a kernel is compiled. Shapes never are.
struct Variant {
  Kind kind;
  const Format* format = nullptr;
  ScaleType scale_type = ScaleType::kFloat32;
  DType dtype = DType::kFloat32;  ///< What a product multiplies in, or reads.
  int rows = 0;                   ///< Of activations, for each block.
  int span = 0;                   ///< Inputs that are known to share a scale.
  int encoder = -1;               ///< From `find_encoder`.

  auto operator<=>(const Variant&) const = default;

  /// Also its function's name, such as "packmul_rows_affine4_f16_bfloat16_r1_s32".
  std::string name() const;
  int threads() const;
};

/// The number of an encoder that can run on a GPU, or -1.
int find_encoder(Encoder* encoder);

/// One file of ASCII text, with one entry point.
std::string source_of(const Variant& variant, Backend backend);

}  // namespace packmul::detail::gpu
