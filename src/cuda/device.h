// What is kept for each GPU for the life of the process.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string_view>

#include "cuda/api.h"
#include "gpu/queue.h"

namespace packmul::detail::cuda {

const Driver& driver();
/// Throws a `DeviceError` unless `status`, from the driver's `call`, is success.
void check(Status status, std::string_view call);

inline Address address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
inline void* pointer_to(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// It works in the GPU's primary context, as PyTorch and the CUDA runtime do.
class Device {
 public:
  static Device& at(int index);

  /// Makes a device's context the calling thread's, for as long as it lives.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();
  };

  gpu::Processor processor() const { return processor_; }
  gpu::Trusted& trusted() { return trusted_; }

  /// Host memory that kernels can write, so that reading it waits for nothing. Null until made.
  void* fault_word() const { return pointer_to(fault_address_); }
  /// Throws what a kernel has reported there, once.
  void raise_fault() const;

  // The rest need a `Scope`.

  /// No stream may be being captured.
  void make_fault_word();
  Handle function(const gpu::Variant& variant);

  static constexpr int kMostBuffers = 7;
  /// `buffers` take the place of the launch's own.
  void launch(Handle function, const gpu::Launch& launch, const void* const* buffers,
              Handle stream) const;

  static constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;  // NVIDIA's advice for Hopper
  static bool has_cublas();
  void multiply(const gpu::DenseProduct& product, Handle stream, void* workspace);

 private:
  explicit Device(int index);

  int index_;
  int capability_ = 0;
  Handle context_ = nullptr;
  gpu::Processor processor_;
  std::once_flag fault_made_;
  std::atomic<int32_t*> fault_ = nullptr;
  std::atomic<Address> fault_address_ = 0;
  gpu::Trusted trusted_;
  std::mutex functions_mutex_;
  std::map<gpu::Variant, Handle> functions_;
  std::mutex cublas_mutex_;
  Handle cublas_ = nullptr;
};

}  // namespace packmul::detail::cuda
