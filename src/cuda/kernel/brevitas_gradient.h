// The gradient of Brevitas's fake quantization. It sums over a group in order, so one thread takes
// each group, and works in a run of scratch memory: nine bytes for each element.
#pragma once

#include "cuda/kernel/groups.h"

using Arguments = EncodeArguments;

struct Shared {};

INLINE void run(Thread self, Shared&, const Arguments& given, const uint8_t* in,
                const uint8_t* grad, uint8_t* out, uint8_t* scratch) {
  const int64_t index = self.block * kThreads + self.index;
  if (index >= given.groups) return;
  const int dtype = int(given.in.dtype);
  const Stretch all = elements_of(given, index);
  const int64_t longest = least(given.group_size, given.length);
  const int64_t room = given.groups * longest;
  float* values = reinterpret_cast<float*>(scratch) + index * longest;
  float* gradient = values + room;
  uint8_t* codes = scratch + 8 * room + index * longest;

  Extremes extremes;
  for (int64_t i = 0; i < all.count; ++i) {
    extremes.take(values[i] = get_float(in, dtype, all.first + i * all.stride));
    gradient[i] = get_float(grad, dtype, all.first + i * all.stride);
  }
  const Group group = extremes.group({values, size_t(all.count)}, all.count);
  const bool finite = !std::isnan(group.amax);
  const Codebook codebook;
  if (finite) {
    brevitas_backward(make_encoding(given, codebook, nullptr), group, Role(given.role), codes,
                      gradient);
  }
  for (int64_t i = 0; i < all.count; ++i) {
    put_float(out, dtype, all.first + i * all.stride, finite ? gradient[i] : kNaN);
  }
}
