// Cutting a product into blocks of `stages`, so that a GPU is evenly filled.
#pragma once

#include "gpu/route.h"

namespace packmul::detail::gpu {

struct Work {
  int64_t rows;
  int64_t outputs;
  int64_t depth;
  int bits;  ///< Of each weight.
  /// The rows are those of a likely group, among others that the host knows nothing of.
  bool grouped;
  bool left_across;
  bool right_across;
};

/// All but its type and span.
Route staged_route(const Processor& processor, const Work& work, const Wish& wish);

}  // namespace packmul::detail::gpu
