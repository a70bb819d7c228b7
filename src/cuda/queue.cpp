#include "cuda/queue.h"

#include "base/check.h"

namespace packmul::detail::cuda {

StreamQueue::StreamQueue(const packmul::cuda::Stream& stream)
    : stream_(stream), device_(Device::at(stream.device)), scope_(device_) {
  device_.raise_fault();
}

StreamQueue::~StreamQueue() {
  // This can fail only if the stream is already broken, which the next call will report.
  for (const Address address : owned_)
    static_cast<void>(driver().cuMemFreeAsync(address, stream_.handle));
}

void* StreamQueue::allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  if (stream_.allocate) {
    void* scratch = stream_.allocate(bytes);
    if (scratch == nullptr || address_of(scratch) % 256 != 0) {
      fail("cuda", "the stream's allocator must give ", bytes,
           " bytes on a multiple of 256, not at ", scratch);
    }
    return scratch;
  }
  owned_.reserve(owned_.size() + 1);
  Address address = 0;
  check(driver().cuMemAllocAsync(&address, bytes, stream_.handle), "cuMemAllocAsync");
  owned_.push_back(address);
  return pointer_to(address);
}

void StreamQueue::run(const gpu::Step& step) {
  if (const auto* kernel = std::get_if<gpu::Launch>(&step)) {
    device_.launch(device_.function(kernel->variant), *kernel, kernel->buffers.data(),
                   stream_.handle);
  } else if (const auto* clear = std::get_if<gpu::Clear>(&step)) {
    check(driver().cuMemsetD8Async(address_of(clear->address), 0, clear->bytes, stream_.handle),
          "cuMemsetD8Async");
  } else {
    if (workspace_ == nullptr) workspace_ = allocate(Device::kWorkspaceBytes);
    device_.multiply(std::get<gpu::DenseProduct>(step), stream_.handle, workspace_);
  }
}

void StreamQueue::read(void* host, const void* address, int64_t bytes) {
  check(driver().cuMemcpyDtoHAsync_v2(host, address_of(address), bytes, stream_.handle),
        "cuMemcpyDtoHAsync");
  wait();
}

void StreamQueue::write(void* address, const void* host, int64_t bytes) {
  check(driver().cuMemcpyHtoDAsync_v2(address_of(address), host, bytes, stream_.handle),
        "cuMemcpyHtoDAsync");
  wait();
}

void StreamQueue::check_can_wait(std::string_view op, std::string_view why) {
  int capture = kNotCapturing;
  check(driver().cuStreamIsCapturing(stream_.handle, &capture), "cuStreamIsCapturing");
  if (capture != kNotCapturing) {
    fail<DeviceError>(op, "this can't be captured in a CUDA graph now, because it has to ", why,
                      "; make the same call once before capturing, or keep it out of the graph");
  }
}

void* StreamQueue::fault_word() {
  if (device_.fault_word() == nullptr) {
    check_can_wait("cuda", "allocate memory on the host");
    device_.make_fault_word();
  }
  return device_.fault_word();
}

void StreamQueue::finish() {
  wait();
  device_.raise_fault();
}

void StreamQueue::wait() const {
  check(driver().cuStreamSynchronize(stream_.handle), "cuStreamSynchronize");
}

}  // namespace packmul::detail::cuda
