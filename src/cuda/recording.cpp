#include "cuda/recording.h"

#include <algorithm>

#include "base/check.h"

namespace packmul::detail::cuda {
namespace {

// A placeholder has its buffer's number, from one, above any offset that steps add to it.
constexpr int kOffsetBits = 56;

void* resolved(const void* placeholder, const Recording::Addresses& addresses) {
  if (placeholder == nullptr) return nullptr;
  const Address buffer = (address_of(placeholder) >> kOffsetBits) - 1;
  const Address start =
      buffer == Recording::kBuffers ? addresses.scratch : addresses.buffers.at(buffer);
  return pointer_to(start + address_of(placeholder) % (Address{1} << kOffsetBits));
}

}  // namespace

class Recording::Recorder final : public gpu::Queue {
 public:
  Recorder(Recording& recording, const packmul::cuda::Stream& stream)
      : recording_(recording), real_(stream) {}

  const gpu::Backend& backend() const override { return real_.backend(); }
  gpu::Processor processor() const override { return real_.processor(); }
  gpu::Trusted& trusted() override { return real_.trusted(); }
  bool has_dense_product() override { return real_.has_dense_product(); }
  gpu::Queue& for_trials() override { return real_; }

  void* allocate(int64_t bytes) override {
    if (bytes == 0) return nullptr;
    void* scratch = pointer_to(address_of(placeholder(kBuffers)) + recording_.scratch_bytes_);
    recording_.scratch_bytes_ += round_up(bytes, 256);
    return scratch;
  }

  void run(const gpu::Step& step) override {
    if (const auto* launch = std::get_if<gpu::Launch>(&step)) {
      recording_.entries_.push_back({step, recording_.device_.function(launch->variant)});
      return;
    }
    if (!std::holds_alternative<gpu::DenseProduct>(step)) refuse();
    if (recording_.workspace_ == nullptr) recording_.workspace_ = allocate(Device::kWorkspaceBytes);
    recording_.entries_.push_back({step});
  }

  void read(void* /*host*/, const void* /*address*/, int64_t /*bytes*/) override { refuse(); }
  void write(void* /*address*/, const void* /*host*/, int64_t /*bytes*/) override { refuse(); }
  void check_can_wait(std::string_view /*op*/, std::string_view /*why*/) override { refuse(); }
  void* fault_word() override { refuse(); }

 private:
  [[noreturn]] static void refuse() { fail<DeviceError>("cuda", "only products can be recorded"); }

  Recording& recording_;
  StreamQueue real_;
};

void* Recording::placeholder(int buffer) {
  return pointer_to((static_cast<Address>(buffer) + 1) << kOffsetBits);
}

Recording::Recording(const packmul::cuda::Stream& stream,
                     const std::function<void(gpu::Queue&)>& operation)
    : device_(Device::at(stream.device)) {
  Recorder recorder(*this, stream);
  operation(recorder);
}

void Recording::repeat(Handle stream, const Addresses& addresses) const {
  const Device::Scope scope(device_);
  device_.raise_fault();
  const auto at = [&](const void* placeholder) { return resolved(placeholder, addresses); };
  for (const auto& [step, function] : entries_) {
    if (const auto* launch = std::get_if<gpu::Launch>(&step)) {
      std::array<const void*, Device::kMostBuffers> buffers{};
      std::transform(launch->buffers.begin(), launch->buffers.end(), buffers.begin(), at);
      device_.launch(function, *launch, buffers.data(), stream);
    } else {
      auto product = std::get<gpu::DenseProduct>(step);
      product.x = at(product.x);
      product.weights = at(product.weights);
      product.out = at(product.out);
      device_.multiply(product, stream, at(workspace_));
    }
  }
}

}  // namespace packmul::detail::cuda
