// Raises a word, which starts at zero, to the bits of an array's largest finite magnitude.
#pragma once

#include "gpu/kernel/arrays.h"

using Arguments = WalkArguments;

struct Shared {};

INLINE void run(Thread self, Shared&, const Arguments& given, const uint8_t* in, uint8_t* peak) {
  uint32_t most = 0;
  for (int step = 0; step < kOctet; ++step) {
    const int64_t first = ((self.block * kOctet + step) * kThreads + self.index) * kOctet;
    const Floats values = get_floats(in, int(given.array.dtype), given.array.aligned != 0,
                                     {first, given.count - first, 1});
    UNROLLED for (const float value : values.at) {
      const uint32_t magnitude = word_of(value) & 0x7FFFFFFFU;
      if (magnitude > most && magnitude < 0x7F800000U) most = magnitude;
    }
  }
  most = __reduce_max_sync(~0U, most);
  if (self.index % kWarp == 0) atomicMax(reinterpret_cast<uint32_t*>(peak), most);
}
