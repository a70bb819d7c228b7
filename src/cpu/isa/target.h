// Compiling part of a file for an instruction set that the rest of the program can't assume.
//
// A compiler flag would also apply to the inline functions that the file shares with others, and
// the linker could then keep that copy for everyone. So each file includes this header, which
// brings in everything shared, and only then opens a region for its own code and kernel/.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <utility>

#include "base/unroll.h"
#include "cpu/kernels.h"

#define PACKMUL_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define PACKMUL_BEGIN_TARGET(features) \
  PACKMUL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PACKMUL_END_TARGET PACKMUL_PRAGMA(clang attribute pop)
#else
#define PACKMUL_BEGIN_TARGET(features) \
  PACKMUL_PRAGMA(GCC push_options) PACKMUL_PRAGMA(GCC target(features))
#define PACKMUL_END_TARGET PACKMUL_PRAGMA(GCC pop_options)
#endif
