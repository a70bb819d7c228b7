#include "gpu/route.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "base/check.h"

namespace packmul::detail::gpu {
namespace {

// None of these thresholds has been measured on a GPU. They come from counting instructions and
// bytes, and bench/cuda_kernels.py times every route on either side of them.

// `rows` decodes once for four rows, and `tiles` always pays for 64.
constexpr int64_t kMostForRows = 12;
// Decoding to memory and reading it back moves as many bytes as some six passes over the codes.
constexpr int64_t kMostForFragments = 192;
// Each band of a group reads the weights again, and `tiles` has twice the rows in one.
constexpr int64_t kMostForGroupedFragments = 64;
constexpr int64_t kMostForTiles = 64;
constexpr int64_t kPanelBytes = int64_t{64} << 20;
// Offsets within a panel then fit 31 bits.
constexpr int64_t kLongestDirectRow = int64_t{1} << 26;

std::atomic<int> forced{-1};

Route dense_route(const Problem& problem) {
  const Geometry& geometry = *problem.geometry;
  const int64_t depth = problem.along ? geometry.columns : geometry.rows;
  const int64_t outputs = problem.along ? geometry.rows : geometry.columns;
  constexpr int64_t kStep = 256;  // the widest of the vendor's tiles
  const int64_t most = std::max(kPanelBytes / size_of(problem.dtype) / depth / kStep, int64_t{1});
  const int64_t steps = ceil_div(outputs, kStep);
  const int64_t panel = std::min(ceil_div(steps, ceil_div(steps, most)) * kStep, outputs);
  const int64_t height = round_up(ceil_div(kPanelBytes / size_of(DType::kFloat32), panel), kStep);
  return {.kind = Kind::kDense, .dtype = problem.dtype, .panel = panel, .height = height};
}

}  // namespace

Route choose_route(const Problem& problem, std::optional<Kind> wanted) {
  const Geometry& geometry = *problem.geometry;
  const Backend& backend = *problem.backend;
  const int span = geometry.group_alignment();
  const bool direct = problem.along && span >= 16 && geometry.columns <= kLongestDirectRow &&
                      !geometry.spec.is_ordered();
  const bool halves = backend.has(Kind::kFragments) && problem.dtype != DType::kFloat32;
  const bool vectors = problem.aligned && geometry.columns % 8 == 0;
  const auto [least, most] = std::minmax({geometry.rows, geometry.columns, problem.rows});
  const bool dense = problem.has_dense_product && !problem.grouped && least > 0 &&
                     most <= std::numeric_limits<int32_t>::max();

  const auto can = [&](Kind kind) {
    return kind == Kind::kRows        ? direct
           : kind == Kind::kFragments ? direct && halves && vectors
                                      : kind == Kind::kTiles || dense;
  };
  const int64_t rows = problem.rows;
  const int64_t most_fused = problem.grouped ? kMostForGroupedFragments : kMostForFragments;
  const Kind kind = wanted && can(*wanted)                        ? *wanted
                    : can(Kind::kFragments) && rows <= most_fused ? Kind::kFragments
                    : can(Kind::kRows) && rows <= kMostForRows    ? Kind::kRows
                    : dense && rows > kMostForTiles               ? Kind::kDense
                                                                  : Kind::kTiles;
  switch (kind) {
    case Kind::kFragments: return {kind, problem.dtype, rows <= 8 ? 8 : rows <= 16 ? 16 : 32, span};
    case Kind::kDense: return dense_route(problem);
    default: break;
  }
  Route route =
      kind == Kind::kRows
          ? Route{kind, problem.dtype, rows <= 1 ? 1 : 4, std::min(span, kBlock)}
          : Route{kind, backend.multiplies_narrow_types ? problem.dtype : DType::kFloat32};
  if (geometry.spec.is_ordered()) {
    route.note = "an order of columns rules out the fused kernels";
  } else if (problem.along && span < 16) {
    route.note = "groups that don't start on multiples of 16 inputs rule out the fused kernels";
  } else if (direct && halves && !vectors) {
    route.note = "the fused tensor-core kernel needs rows that start on multiples of 16 bytes";
  } else if (backend.may_have_dense_product && !problem.has_dense_product && !problem.grouped &&
             rows > kMostForTiles) {
    route.note = "cuBLAS was not found";
  }
  return route;
}

void force_route(std::string_view name) {
  constexpr std::array kKinds{Kind::kRows, Kind::kFragments, Kind::kTiles, Kind::kDense};
  std::array<std::string_view, kKinds.size()> names;
  std::transform(kKinds.begin(), kKinds.end(), names.begin(), kind_name);
  forced =
      name.empty() ? -1 : static_cast<int>(kKinds.at(choose("force_route", "kernel", name, names)));
}

std::optional<Kind> forced_route() {
  const int kind = forced;
  return kind < 0 ? std::nullopt : std::optional(static_cast<Kind>(kind));
}

}  // namespace packmul::detail::gpu
