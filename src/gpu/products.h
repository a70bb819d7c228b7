// The steps of each product: its kernels, their geometry and their arguments.
#pragma once

#include <optional>
#include <variant>

#include "gpu/decoding.h"
#include "gpu/route.h"
#include "packmul/grouped.h"

namespace packmul::detail::gpu {

/// A plain factor. One that has been rounded is bare elements, with a float32 scale for each sum.
struct Operand {
  ArrayView array;
  const void* scales = nullptr;
};

struct ProductCall {
  ArrayView x;  ///< [rows, depth].
  Resident weight;
  bool along;
  std::optional<ArrayView> bias;
  MutableArrayView out;  ///< [rows, outputs].
};

void add_product(Job& job, const ProductCall& call, const Route& route);

/// The formats in `options` are not used: the operands are rounded already.
struct GmmCall {
  Operand lhs;
  std::variant<Operand, Resident> rhs;
  ArrayView group_sizes;
  MutableArrayView out;
  const GmmOptions& options;
};

void add_gmm(Job& job, const GmmCall& call, const Route& route);

void add_tgmm(Job& job, const ArrayView& lhs, const ArrayView& rhs, const ArrayView& group_sizes,
              const MutableArrayView& out, const TgmmOptions& options, const Route& route);

/// For two plain factors, given as in `PlainProblem`.
Route plain_route(const Queue& queue, const Operand& left, const Operand& right, int64_t rows,
                  bool left_across, bool right_across);

}  // namespace packmul::detail::gpu
