// Runs a GPU kernel on the CPU, with a fiber for each of a block's threads.
//
// A warp runs alone until all its threads wait at a barrier, and blocks go through their warps
// forwards and backwards in turn. So a missing barrier shows whichever way it would have mattered.
// Kernels include this, so it includes nothing.
#pragma once

namespace emulator {

constexpr int kWarp = 32;

struct Position {
  unsigned block;
  unsigned thread;
};

/// Gives null, or what the kernel did that a GPU forbids.
const char* run_grid(unsigned blocks, unsigned threads, void (*kernel)(void* const* arguments),
                     void* const* arguments, unsigned shared_bytes = 0);

Position position();

void barrier();

/// Waits for the whole warp, which must be at the same call. `operation` then runs once, with what
/// each thread brought.
void across_warp(void (*operation)(void* const* lanes), void* own);

/// Fills a block's shared memory with NaN, for the first of its threads to call this.
void poison_shared(void* memory, unsigned long bytes);

/// The memory that `poison_shared` was last given, and places in it as PTX numbers them.
void* shared();
unsigned shared_address(const void* pointer);
/// Ends the program unless that many bytes are inside it, and start on a multiple of their number.
void* shared_at(unsigned address, unsigned long bytes);

/// Conversions that a GPU has instructions for, written apart from the library's own.
float from_half(unsigned short code);
unsigned short to_half(float value);
unsigned short to_brain(float value);

template <class To, class From>
inline To cast_bits(From from) {
  static_assert(sizeof(To) == sizeof(From), "the sizes must agree");
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulator
