// Asking for memory ahead of its use.
#pragma once

#include "gpu/kernel/arrays.h"

/// An address in a block's own memory, as PTX takes it.
INLINE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

/// Starts to copy sixteen bytes to a block's memory, or else zeros, without reading anything.
INLINE void start_copy(uint32_t to, const uint8_t* from, bool exists) {
  const uint32_t size = exists ? 16 : 0;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(to), "l"(from), "r"(size)
               : "memory");
}

/// The copies that this thread has started since the last call become one batch.
INLINE void close_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

/// Waits for all of this thread's batches but the latest few.
template <int Latest>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(Latest) : "memory");
}

/// Brings a byte and its neighbours into the second-level cache.
INLINE void prefetch(const uint8_t* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}
