#pragma once

#include <vector>

#include "cuda/backend.h"
#include "cuda/device.h"
#include "packmul/cuda_stream.h"

namespace packmul::detail::cuda {

/// One operation on a caller's stream. Making one raises what earlier kernels have reported.
class StreamQueue final : public gpu::Queue {
 public:
  explicit StreamQueue(const packmul::cuda::Stream& stream);
  StreamQueue(const StreamQueue&) = delete;
  StreamQueue& operator=(const StreamQueue&) = delete;
  ~StreamQueue() override;

  const gpu::Backend& backend() const override { return cuda::backend(); }
  gpu::Processor processor() const override { return device_.processor(); }
  gpu::Trusted& trusted() override { return device_.trusted(); }
  bool has_dense_product() override { return Device::has_cublas(); }
  void* allocate(int64_t bytes) override;
  void run(const gpu::Step& step) override;
  void read(void* host, const void* address, int64_t bytes) override;
  void write(void* address, const void* host, int64_t bytes) override;
  void check_can_wait(std::string_view op, std::string_view why) override;
  void* fault_word() override;

  /// Waits for the stream, and raises what its kernels have reported.
  void finish();

 private:
  void wait() const;

  const packmul::cuda::Stream& stream_;
  Device& device_;
  Device::Scope scope_;
  std::vector<Address> owned_;
  void* workspace_ = nullptr;
};

}  // namespace packmul::detail::cuda
