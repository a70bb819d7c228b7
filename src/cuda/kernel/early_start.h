// For the kernels that cuda/backend.cpp marks `starts_early`, whose launch overlaps earlier work.
#pragma once

#include "gpu/kernel/arrays.h"

/// Until it has called this, such a kernel may do nothing with memory but `prefetch`. From then on
/// the next one may start.
INLINE void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
  asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
#endif
}
