// The x86 intrinsics: the compiler's, or in a test build an emulation of them for any CPU.
#pragma once

#include "cpu/isa/target.h"

#ifdef PACKMUL_EMULATE_AVX512

#include "emulated_avx512.h"

#undef PACKMUL_BEGIN_TARGET
#undef PACKMUL_END_TARGET
#define PACKMUL_BEGIN_TARGET(features)
#define PACKMUL_END_TARGET
#define PACKMUL_KEEP_IN_REGISTER(vector)

#else

// GCC 12 takes the "undefined" vectors inside its own AVX-512 header for uninitialized ones.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

/// Stops GCC from regrouping a chain of integer sums, which makes it spill every product.
#define PACKMUL_KEEP_IN_REGISTER(vector) asm volatile("" : "+v"(vector))

#endif
