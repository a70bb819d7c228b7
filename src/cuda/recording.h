// An operation that is checked, planned and tried once, and then repeated on other buffers.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "cuda/queue.h"

namespace packmul::detail::cuda {

class Recording {
 public:
  static constexpr int kBuffers = 4;
  /// Each on a multiple of 16 bytes, and the scratch memory of 256.
  struct Addresses {
    std::array<Address, kBuffers> buffers;
    Address scratch;
  };

  /// What an operation is given in place of a buffer's address. Nothing can be read there.
  static void* placeholder(int buffer);

  /// The operation must not depend on what its buffers hold. Only trials run on `stream`.
  Recording(const packmul::cuda::Stream& stream, const std::function<void(gpu::Queue&)>& operation);

  int64_t scratch_bytes() const { return scratch_bytes_; }
  void repeat(Handle stream, const Addresses& addresses) const;

 private:
  class Recorder;

  struct Entry {
    gpu::Step step;
    Handle function = nullptr;  ///< Of a launch.
  };

  Device& device_;
  std::vector<Entry> entries_;
  int64_t scratch_bytes_ = 0;
  void* workspace_ = nullptr;
};

}  // namespace packmul::detail::cuda
