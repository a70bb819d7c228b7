// Sets the constants of a double-quantized tensor from its float32 scales. Their mean depends on
// the order of the sum, so one thread takes it, as the CPU does.
#pragma once

#include "cuda/kernel/encoding.h"
#include "encode/mean.h"

using Arguments = WalkArguments;

struct Shared {};

INLINE void run(Thread self, Shared&, const Arguments& given, const uint8_t* scales,
                uint8_t* packed, uint8_t* fault) {
  if (self.index != 0) return;
  Constants constants;
  constants.nested_offset = mean_as_torch(reinterpret_cast<const float*>(scales), given.count);
  if (std::isinf(constants.nested_offset)) put(fault, 0, int32_t{kBadValues});
  put(packed, 0, constants);
}
