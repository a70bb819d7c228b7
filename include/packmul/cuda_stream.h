#pragma once

#include <cstdint>
#include <functional>

namespace packmul::cuda {

/// Where the operations of cuda.h run.
struct Stream {
  int device = 0;
  /// A `cudaStream_t` of that device. Null is its default stream.
  void* handle = nullptr;
  /// Gives scratch memory, on a multiple of 256 bytes, that nothing else will use until the work of
  /// the present call has run. By default it comes from CUDA's stream-ordered allocator.
  std::function<void*(int64_t bytes)> allocate = nullptr;
};

}  // namespace packmul::cuda
