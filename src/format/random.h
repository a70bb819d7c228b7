// Random tensors, for checking kernels. They need no method, so any declaration can have one.
#pragma once

#include <random>

#include "format/parts.h"

namespace packmul::detail {

/// Its values are finite and at most a few in size. Neighbouring groups' scales differ up to
/// eightfold, so that one is no good for the next.
Parts random_parts(const Spec& spec, std::minstd_rand& random);

}  // namespace packmul::detail
