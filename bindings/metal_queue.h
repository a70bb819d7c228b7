// Metal's queue is PyTorch's, which only Python can reach. `host` is a `metal.Buffers`.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "arrays.h"
#include "gpu/queue.h"
#include "metal/backend.h"

namespace packmul::bindings {

class MetalQueue final : public detail::gpu::Queue {
 public:
  explicit MetalQueue(nb::handle host) : host_(host) {}

  const detail::gpu::Backend& backend() const override { return detail::metal::backend(); }
  bool has_dense_product() override { return false; }
  void check_can_wait(std::string_view /*op*/, std::string_view /*why*/) override {}

  // Nothing reads it. The host gives one only when its caller has vouched for the input.
  void* fault_word() override {
    return std::bit_cast<void*>(nb::cast<uintptr_t>(host_.attr("fault_word")()));
  }

  detail::gpu::Trusted& trusted() override {
    static detail::gpu::Trusted trusted;
    return trusted;
  }

  void* allocate(int64_t bytes) override {
    return std::bit_cast<void*>(nb::cast<uintptr_t>(host_.attr("allocate")(bytes)));
  }

  void run(const detail::gpu::Step& step) override {
    const auto& launch = std::get<detail::gpu::Launch>(step);
    const std::string name = launch.variant.name();
    if (!nb::cast<bool>(host_.attr("has_kernel")(name))) {
      host_.attr("compile")(name, source_of(launch.variant, backend()));
    }
    nb::list buffers;
    for (const void* buffer : launch.buffers) buffers.append(number(buffer));
    host_.attr("launch")(name, launch.blocks, backend()[launch.variant.kind].threads,
                         launch.arguments, buffers);
  }

  void read(void* host, const void* address, int64_t bytes) override {
    host_.attr("read")(memory(host, bytes), number(address));
  }

  void write(void* address, const void* host, int64_t bytes) override {
    host_.attr("write")(number(address),
                        memory(const_cast<void*>(host), bytes));  // NOLINT(*-const-cast)
  }

 private:
  static uintptr_t number(const void* address) { return std::bit_cast<uintptr_t>(address); }

  static nb::object memory(void* start, int64_t bytes) {
    const NumPy array(start, {static_cast<size_t>(bytes)}, nb::handle(), {}, nb::dtype<uint8_t>());
    return nb::cast(array, nb::rv_policy::reference);
  }

  nb::handle host_;
};

}  // namespace packmul::bindings
