// Choosing the kernel of a product. These are pure functions of their arguments.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "gpu/backend.h"
#include "tensor/geometry.h"

namespace packmul::detail::gpu {

struct Route {
  Kind kind = Kind::kTiles;
  DType dtype = DType::kFloat32;  ///< As in `Variant`, like the next two.
  int rows = 0;
  int span = 0;
  int64_t panel = 0;   ///< For a dense product: the outputs that are decoded at a time.
  int64_t height = 0;  ///< And the rows at a time, where float32 sums wait in scratch memory.
  std::string_view note = {};  ///< Why it is slower than it might be.
};

/// A product of plain activations and a packed weight.
struct Problem {
  const Backend* backend;
  const Geometry* geometry;
  bool along;  ///< It sums along the held matrix's rows.
  DType dtype;
  bool aligned;
  int64_t rows;  ///< For `gmm`, as many as a large group is likely to have.
  bool grouped;
  bool has_dense_product;
};

/// `wanted` is taken if it can run the problem at all.
Route choose_route(const Problem& problem, std::optional<Kind> wanted);

/// For tests and benchmarks: prefer "rows", "fragments", "tiles" or "dense". Empty restores the
/// choice.
void force_route(std::string_view name);
std::optional<Kind> forced_route();

}  // namespace packmul::detail::gpu
