// `_core.Gpu`, whose methods are the module's functions of the same names, on a device.
// They keep the interpreter's lock, since they only queue work, and call back for memory.
#include "gpu.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "cuda/recording.h"
#include "metal_queue.h"
#include "names.h"
#include "ops/checks.h"
#include "ops/gpu/operations.h"
#include "spec.h"

namespace packmul::bindings {
namespace {

using namespace nb::literals;
namespace gpu = detail::gpu;

/// A contiguous array on the device: its address, the name of its type, and its shape.
using Buffer = std::tuple<uintptr_t, std::string, Shape>;

MutableArrayView out_of(const Buffer& buffer) {
  const auto& [address, dtype, shape] = buffer;
  return {std::bit_cast<void*>(address), dtype_named(dtype), shape};
}

ArrayView in_of(const Buffer& buffer) {
  MutableArrayView view = out_of(buffer);
  return {view.data, view.dtype, std::move(view.shape)};
}

std::optional<ArrayView> in_of(const std::optional<Buffer>& buffer) {
  return buffer ? std::optional(in_of(*buffer)) : std::nullopt;
}

gpu::Resident resident(const TensorSpec& spec, const Buffer& storage) {
  const ArrayView bytes = in_of(storage);
  detail::check_storage(*spec.geometry(), bytes.data,
                        element_count(bytes.shape) * size_of(bytes.dtype));
  return {spec.geometry().get(), bytes.data};
}

cuda::Stream stream_of(const nb::object& allocate, int device, uintptr_t handle) {
  return {device, std::bit_cast<void*>(handle), [&](int64_t bytes) {
            return std::bit_cast<void*>(nb::cast<uintptr_t>(allocate(bytes)));
          }};
}

struct Gpu {
  /// For CUDA, what allocates scratch memory. For Metal, what does everything.
  nb::object host;
  std::optional<int> cuda_device;
  uintptr_t cuda_stream = 0;

  template <class Operation>
  auto run(const Operation& operation) const {
    if (!cuda_device) {
      MetalQueue queue(host);
      return operation(queue);
    }
    const cuda::Stream stream = stream_of(host, *cuda_device, cuda_stream);
    detail::cuda::StreamQueue queue(stream);
    return operation(queue);
  }
};

void bind_rounding(nb::class_<Gpu>& type) {
  type.def(
      "quantize",
      [](const Gpu& self, const Buffer& w, std::string_view format, const QuantizeOptions& options,
         const Buffer& storage) {
        self.run([&](gpu::Queue& queue) {
          gpu::quantize(queue, in_of(w), format, options, out_of(storage).data);
        });
      },
      "w"_a, "format"_a, "options"_a, "storage"_a);
  type.def_static(
      "describe_quantized",
      [](const Buffer& w, std::string_view format, const QuantizeOptions& options) {
        const TensorSpec spec(std::make_shared<const detail::Geometry>(
            gpu::spec_of_quantized(in_of(w), format, options)));
        return std::tuple(spec.text(), spec.nbytes());
      },
      "w"_a, "format"_a, "options"_a);
  type.def(
      "fake_quantize",
      [](const Gpu& self, const Buffer& x, std::string_view format, const QuantizeOptions& options,
         const Buffer& out) {
        self.run([&](gpu::Queue& queue) {
          gpu::fake_quantize(queue, in_of(x), format, out_of(out), options);
        });
      },
      "x"_a, "format"_a, "options"_a, "out"_a);
  type.def(
      "fake_quantize_backward",
      [](const Gpu& self, const Buffer& x, const Buffer& grad, std::string_view format,
         const QuantizeOptions& options, std::string_view role, const Buffer& out) {
        self.run([&](gpu::Queue& queue) {
          gpu::fake_quantize_backward(queue, in_of(x), in_of(grad), format, out_of(out), options,
                                      role_named(role));
        });
      },
      "x"_a, "grad"_a, "format"_a, "options"_a, "role"_a, "out"_a);
}

void bind_operations(nb::class_<Gpu>& type) {
  type.def(
      "dequantize",
      [](const Gpu& self, const TensorSpec& spec, const Buffer& storage, const Buffer& out) {
        self.run([&](gpu::Queue& queue) {
          gpu::dequantize(queue, resident(spec, storage), out_of(out));
        });
      },
      "spec"_a, "storage"_a, "out"_a);
  type.def(
      "embedding",
      [](const Gpu& self, const Buffer& ids, const TensorSpec& spec, const Buffer& storage,
         const Buffer& out) {
        self.run([&](gpu::Queue& queue) {
          gpu::embedding(queue, in_of(ids), resident(spec, storage), out_of(out));
        });
      },
      "ids"_a, "spec"_a, "storage"_a, "out"_a);
  type.def(
      "linear",
      [](const Gpu& self, const Buffer& x, const TensorSpec& spec, const Buffer& storage,
         const std::optional<Buffer>& bias, std::string_view precision, const Buffer& out) {
        precision_named("linear", precision);
        self.run([&](gpu::Queue& queue) {
          gpu::multiply(queue, Product::kLinear, in_of(x), resident(spec, storage), out_of(out),
                        in_of(bias));
        });
      },
      "x"_a, "spec"_a, "storage"_a, "bias"_a.none(), "precision"_a, "out"_a);
  type.def(
      "matmul",
      [](const Gpu& self, const Buffer& x, const TensorSpec& spec, const Buffer& storage,
         std::string_view precision, const Buffer& out) {
        precision_named("matmul", precision);
        self.run([&](gpu::Queue& queue) {
          gpu::multiply(queue, Product::kMatmul, in_of(x), resident(spec, storage), out_of(out),
                        std::nullopt);
        });
      },
      "x"_a, "spec"_a, "storage"_a, "precision"_a, "out"_a);
  type.def(
      "plan",
      [](const Gpu& self, const TensorSpec& spec, int64_t rows, std::string_view dtype,
         std::string_view precision, std::string_view op) {
        return fields_of(self.run([&](gpu::Queue& queue) {
          return gpu::plan(queue, *spec.geometry(), rows, dtype_named(dtype),
                           precision_named("plan", precision), product_named(op));
        }));
      },
      "spec"_a, "rows"_a, "dtype"_a, "precision"_a, "op"_a);
}

void bind_grouped(nb::class_<Gpu>& type) {
  type.def(
      "gmm",
      [](const Gpu& self, const Buffer& lhs, const TensorSpec* spec, const Buffer& rhs,
         const Buffer& group_sizes, bool transpose_rhs, int64_t group_offset,
         const std::optional<Buffer>& existing_out, const std::string& lhs_format,
         const std::string& rhs_format, std::string_view precision, const Buffer& out) {
        const GmmOptions options{transpose_rhs, group_offset, in_of(existing_out),
                                 lhs_format,    rhs_format,   precision_named("gmm", precision)};
        self.run([&](gpu::Queue& queue) {
          if (spec != nullptr) {
            gpu::gmm(queue, in_of(lhs), resident(*spec, rhs), in_of(group_sizes), out_of(out),
                     options);
          } else {
            gpu::gmm(queue, in_of(lhs), in_of(rhs), in_of(group_sizes), out_of(out), options);
          }
        });
      },
      "lhs"_a, "spec"_a.none(), "rhs"_a, "group_sizes"_a, "transpose_rhs"_a, "group_offset"_a,
      "existing_out"_a.none(), "lhs_format"_a, "rhs_format"_a, "precision"_a, "out"_a);
  type.def(
      "tgmm",
      [](const Gpu& self, const Buffer& lhs, const Buffer& rhs, const Buffer& group_sizes,
         bool transpose_lhs, int64_t group_offset, const std::optional<Buffer>& existing_out,
         const Buffer& out) {
        self.run([&](gpu::Queue& queue) {
          gpu::tgmm(queue, in_of(lhs), in_of(rhs), in_of(group_sizes), out_of(out),
                    {transpose_lhs, group_offset, in_of(existing_out)});
        });
      },
      "lhs"_a, "rhs"_a, "group_sizes"_a, "transpose_lhs"_a, "group_offset"_a,
      "existing_out"_a.none(), "out"_a);
}

// The addresses in the buffers are not used, and `repeat` takes them in the same order.
void bind_recording(nb::module_& m, nb::class_<Gpu>& type) {
  using detail::cuda::Address;
  using detail::cuda::Recording;
  nb::class_<Recording>(m, "Recording")
      .def_prop_ro("scratch_bytes", &Recording::scratch_bytes)
      .def("repeat", [](const Recording& self, uintptr_t stream, Address x, Address storage,
                        Address bias, Address out, Address scratch) {
        self.repeat(std::bit_cast<void*>(stream), {{x, storage, bias, out}, scratch});
      });
  type.def(
      "record_linear",
      [](const Gpu& self, Buffer x, const TensorSpec& spec, Buffer storage,
         std::optional<Buffer> bias, std::string_view precision, Buffer out) {
        precision_named("linear", precision);
        int count = 0;
        for (Buffer* buffer : {&x, &storage, bias ? &*bias : nullptr, &out}) {
          const auto placeholder = std::bit_cast<uintptr_t>(Recording::placeholder(count++));
          if (buffer != nullptr) std::get<0>(*buffer) = placeholder;
        }
        return Recording(stream_of(self.host, self.cuda_device.value(), self.cuda_stream),
                         [&](gpu::Queue& queue) {
                           gpu::multiply(queue, Product::kLinear, in_of(x), resident(spec, storage),
                                         out_of(out), in_of(bias));
                         });
      },
      "x"_a, "spec"_a, "storage"_a, "bias"_a.none(), "precision"_a, "out"_a);
}

}  // namespace

void bind_gpu(nb::module_& m) {
  nb::class_<Gpu> type(m, "Gpu");
  type.def(nb::init<nb::object, std::optional<int>, uintptr_t>(), "host"_a, "cuda_device"_a.none(),
           "cuda_stream"_a);
  bind_rounding(type);
  bind_operations(type);
  bind_grouped(type);
  bind_recording(m, type);
}

}  // namespace packmul::bindings
