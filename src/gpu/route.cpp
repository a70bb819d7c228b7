#include "gpu/route.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/check.h"
#include "gpu/decoding.h"
#include "gpu/staging.h"

namespace packmul::detail::gpu {
namespace {

// The `routes` suite of bench/run_cuda.py times every kernel on either side of these.

// `rows` decodes once for four rows, and `tiles` always pays for 64.
constexpr int64_t kMostForRows = 12;
constexpr int64_t kFewRows = 16;
// Beyond these, decoding once to memory beats decoding again for each band of rows.
constexpr int64_t kMostForFragments = 64;
constexpr int64_t kMostForTiles = 64;
constexpr int64_t kMostForStages = 1536;
constexpr int64_t kPanelBytes = int64_t{64} << 20;

Wish forced;

// What each kernel needs of a problem. A reason is empty if there is nothing in the way.
struct Fit {
  explicit Fit(const Problem& problem) {
    const Geometry& geometry = *problem.geometry;
    const Spec& spec = geometry.spec;
    const int64_t depth = problem.along ? geometry.columns : geometry.rows;
    const auto [least, most] = std::minmax({geometry.rows, geometry.columns, problem.rows});
    const bool short_spans = geometry.group_alignment() < 16;
    const bool direct = !short_spans && geometry.columns <= kLongestFastRow;
    halves = problem.backend->has(Kind::kStages) && problem.dtype != DType::kFloat32;
    const bool vectors = problem.aligned && depth % kOctet == 0;
    const bool whole = geometry.rows % kLanes == 0 && is_regular(geometry);
    // The rows can be put in the weight's order, if each block's outputs have only one.
    const auto reorders = [&](int outputs) {
      return !spec.is_ordered() ||
             (problem.along && !problem.grouped &&
              (spec.section_rows == geometry.rows || spec.section_rows % outputs == 0));
    };
    rows = direct && problem.along && !spec.is_ordered();
    fragments = direct && problem.along && halves && vectors && reorders(2 * kLanes);
    stages = direct && halves && vectors && whole && reorders(256) && least > 0 &&
             most <= kLongestFastRow * 16;
    dense = problem.has_dense_product && !problem.grouped && least > 0 &&
            most <= std::numeric_limits<int32_t>::max();
    if (stages) return;
    if (spec.is_ordered() && !fragments) {
      reason = "an order of columns rules out the fused kernels";
    } else if (short_spans && (problem.along || halves)) {
      reason = "groups that don't start on multiples of 16 inputs rule out the fused kernels";
    } else if (halves && !vectors) {
      reason = "the fused tensor-core kernels need rows that start on multiples of 16 bytes";
    } else if (halves && !reorders(256) && problem.rows > kFewRows) {
      reason =
          "the kernel for many rows needs each order of columns to serve a multiple of 256 rows";
    } else if (halves && !whole && (problem.rows > kFewRows || !fragments)) {
      reason =
          "the kernel for many rows needs a weight of whole panels of 16 rows, in groups of a "
          "power of two";
    }
  }

  bool allows(Kind kind) const {
    switch (kind) {
      case Kind::kRows: return rows;
      case Kind::kFragments: return fragments;
      case Kind::kStages: return stages;
      case Kind::kDense: return dense;
      default: return true;
    }
  }

  bool halves;  ///< The activations are of a type that tensor cores take.
  bool rows;
  bool fragments;
  bool stages;
  bool dense;
  std::string_view reason;
};

Kind fastest(const Problem& problem, const Fit& fit) {
  const int64_t rows = problem.rows;
  const bool decodes_quickly = fit.dense && !problem.geometry->spec.is_ordered();
  if (fit.fragments && rows <= kFewRows) return Kind::kFragments;
  if (fit.stages && (rows <= kMostForStages || !decodes_quickly)) return Kind::kStages;
  if (fit.fragments && rows <= kMostForFragments) return Kind::kFragments;
  if (fit.rows && rows <= kMostForRows) return Kind::kRows;
  return fit.dense && rows > kMostForTiles ? Kind::kDense : Kind::kTiles;
}

Route dense_route(const Work& work, DType dtype, const Wish& wish) {
  constexpr int64_t kWidest = 256;  // of the vendor's tiles
  const int64_t most = std::max(kPanelBytes / size_of(dtype) / work.depth / kWidest, int64_t{1});
  const int64_t tiles = ceil_div(work.outputs, kWidest);
  const int64_t even = ceil_div(tiles, ceil_div(tiles, most)) * kWidest;
  const int64_t panel = std::min(wish.panel > 0 ? wish.panel : even, work.outputs);
  const int64_t height = round_up(ceil_div(kPanelBytes / size_of(DType::kFloat32), panel), kWidest);
  return {.kind = Kind::kDense, .dtype = dtype, .panel = panel, .height = height};
}

// A narrow layer's inputs are cut up, as long as each block has enough of them to be worth it.
int fragment_slices(const Processor& processor, const Work& work, const Wish& wish) {
  constexpr int64_t kLeastInputs = 512;
  const int64_t blocks = ceil_div(work.outputs, 2 * kLanes);
  if (work.grouped || blocks == 0 || work.depth == 0) return 1;
  if (wish.slices > 0) return wish.slices;
  if (2 * blocks > processor.multiprocessors) return 1;
  const int64_t most = std::max(work.depth / kLeastInputs, int64_t{1});
  return static_cast<int>(std::min(2 * processor.multiprocessors / blocks, most));
}

Route route_of(Kind kind, const Problem& problem, const Wish& wish) {
  const Geometry& geometry = *problem.geometry;
  const int span = geometry.group_alignment();
  const int64_t rows = problem.rows;
  const Work work{.rows = rows,
                  .outputs = problem.along ? geometry.rows : geometry.columns,
                  .depth = problem.along ? geometry.columns : geometry.rows,
                  .bits = geometry.spec.format->bits,
                  .grouped = problem.grouped,
                  .left_across = false,
                  .right_across = !problem.along};
  switch (kind) {
    case Kind::kRows: return {kind, problem.dtype, rows <= 1 ? 1 : 4, std::min(span, kBlock)};
    case Kind::kFragments:
      return {.kind = kind,
              .dtype = problem.dtype,
              .rows = rows <= 8    ? 8
                      : rows <= 16 ? 16
                                   : 32,
              .span = span,
              .slices = fragment_slices(problem.processor, work, wish)};
    case Kind::kDense: return dense_route(work, problem.dtype, wish);
    case Kind::kStages: {
      Route route = staged_route(problem.processor, work, wish);
      route.dtype = problem.dtype;
      route.span = span;
      return route;
    }
    default:
      return {kind, problem.backend->multiplies_narrow_types ? problem.dtype : DType::kFloat32};
  }
}

}  // namespace

Route choose_route(const Problem& problem, const Wish& wish) {
  const Fit fit(problem);
  const Kind kind = wish.kind && fit.allows(*wish.kind) ? *wish.kind : fastest(problem, fit);
  Route route = route_of(kind, problem, wish);
  if (kind != Kind::kDense || (fit.halves && problem.rows <= kMostForStages))
    route.note = fit.reason;
  if (route.note.empty() && kind == Kind::kTiles && problem.backend->may_have_dense_product &&
      !problem.has_dense_product && !problem.grouped && problem.rows > kMostForTiles) {
    route.note = "cuBLAS was not found";
  }
  return route;
}

Route choose_route(const PlainProblem& problem, const Wish& wish) {
  const bool halves = problem.dtype == DType::kFloat16 || problem.dtype == DType::kBFloat16;
  if (!problem.backend->has(Kind::kStages) || !halves || !problem.copyable ||
      wish.kind == Kind::kTiles) {
    return {Kind::kTiles, problem.dtype};
  }
  const Work work{problem.rows, 0, 0, 16, true, problem.left_across, problem.right_across};
  Route route = staged_route(problem.processor, work, wish);
  route.dtype = problem.dtype;
  return route;
}

std::optional<Kind> route_named(std::string_view name) {
  if (name.empty()) return std::nullopt;
  constexpr std::array kKinds{Kind::kRows, Kind::kFragments, Kind::kStages, Kind::kTiles,
                              Kind::kDense};
  std::array<std::string_view, kKinds.size()> names;
  std::transform(kKinds.begin(), kKinds.end(), names.begin(), kind_name);
  return kKinds.at(choose("force_route", "kernel", name, names));
}

void force_route(const Wish& wish) { forced = wish; }
const Wish& forced_route() { return forced; }

}  // namespace packmul::detail::gpu
