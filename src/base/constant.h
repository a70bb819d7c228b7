// For the few headers that are also compiled as CUDA and as Metal, whose own thin layers take the
// place of this one.
#pragma once

#define PACKMUL_CONSTANT inline constexpr
