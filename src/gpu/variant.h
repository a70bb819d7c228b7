// Naming one compiled kernel.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "packmul/array.h"
#include "packmul/format.h"

namespace packmul::detail::gpu {

/// What a step does. A back end has kernels for some of these.
enum class Kind : uint8_t {
  kRows,
  kTiles,
  kBands,
  kDecode,
  kEmbedding,
  kFragments,
  kStages,
  kFinish,
  kReorder,
  kEncode,
  kBrevitasGradient,
  kPack,
  kPeak,
  kMean,
  kDense,  ///< The vendor's matrix product, which has no source here.
};

std::string_view kind_name(Kind kind);

/// How a block of `stages` is laid out. For other kernels it is all zeros.
struct Staging {
  int threads = 0;   ///< It has as many outputs.
  int together = 0;  ///< Blocks that a multiprocessor must hold at once.
  int shared_bytes = 0;
  bool warpgroups = false;
  // Whether a factor's neighbours in memory are lines, rather than inputs.
  bool left_across = false;
  bool right_across = false;

  auto operator<=>(const Staging&) const = default;
};

/// All that is fixed when a kernel is compiled. Shapes never are.
struct Variant {
  Kind kind;
  const Format* format = nullptr;
  Scales scales = {};             ///< A super-group's size is a shape, so here it is at most 1.
  DType dtype = DType::kFloat32;  ///< What a product multiplies in, or reads.
  int rows = 0;                   ///< Of activations, for each block.
  int span = 0;                   ///< Inputs that are known to share a scale.
  bool ordered = false;           ///< The columns are held in another order than their own.
  Staging staging = {};
  std::string_view encoder = {};  ///< A `NamedEncoder`'s name, and its file.
  std::string_view encoder_file = {};

  auto key() const {
    return std::tie(kind, format, scales, dtype, rows, span, ordered, staging, encoder);
  }
  bool operator==(const Variant& other) const { return key() == other.key(); }
  bool operator<(const Variant& other) const { return key() < other.key(); }

  /// Also its function's name, such as "packmul_rows_affine4_f16_bfloat16_r1_s32".
  std::string name() const;
};

}  // namespace packmul::detail::gpu
