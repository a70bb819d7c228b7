// Telling, with no data, which of a weight's inputs are large.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "format/spec.h"

namespace packmul::detail {

/// What a squared error costs in each column of each matrix of a stack.
struct Importance {
  /// Gives the costs of some consecutive elements of the stack.
  void read(Slice slice, float* costs) const;

  std::vector<float> columns;  ///< [matrices, width], or empty if all count alike.
  int64_t width = 1;
  int64_t matrix_size = 1;  ///< The elements that share one row of `columns`.
  bool measured = false;    ///< From a model's real inputs, and not guessed.
};

/// Training leaves nearly all the weights of a very large input near zero, so a column that is far
/// quieter than the others is taken to matter more. Ordinary columns all count alike.
Importance guess_importance(const Spec& spec, const ArrayView& w);

}  // namespace packmul::detail
