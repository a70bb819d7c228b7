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
  DType dtype = DType::kFloat32;  ///< As in `Variant`, like the next three.
  int rows = 0;
  int span = 0;
  Staging staging = {};
  int slices = 1;      ///< Of the inputs, each with blocks of its own.
  int64_t panel = 0;   ///< For a dense product: the outputs that are decoded at a time.
  int64_t height = 0;  ///< And the rows at a time, where float32 sums wait in scratch memory.
  std::string_view note = {};  ///< Why it is slower than it might be.
};

/// For tests and benchmarks: what to take, where it can run the problem at all. Zeros leave the
/// choice open.
struct Wish {
  std::optional<Kind> kind;
  int rows = 0;
  int threads = 0;
  int together = 0;
  int slices = 0;
  int64_t panel = 0;
  bool avoids_warpgroups = false;
};

/// A product of plain activations and a packed weight.
struct Problem {
  const Backend* backend;
  Processor processor;
  const Geometry* geometry;
  bool along;  ///< It sums along the held matrix's rows.
  DType dtype;
  bool aligned;
  int64_t rows;  ///< For `gmm`, as many as a large group is likely to have.
  bool grouped;
  bool has_dense_product;
};

Route choose_route(const Problem& problem, const Wish& wish);

/// A grouped product of two plain factors.
struct PlainProblem {
  const Backend* backend;
  Processor processor;
  DType dtype;    ///< That they are multiplied in.
  bool copyable;  ///< Both are of that type, unscaled, and in aligned octets.
  int64_t rows;
  bool left_across;
  bool right_across;
};

Route choose_route(const PlainProblem& problem, const Wish& wish);

/// "rows", "fragments", "stages", "tiles" or "dense", or none if the name is empty.
std::optional<Kind> route_named(std::string_view name);

/// No product may be running.
void force_route(const Wish& wish);
const Wish& forced_route();

}  // namespace packmul::detail::gpu
