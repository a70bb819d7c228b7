#include "cuda/encoding.h"
#include "ops/checks.h"
#include "ops/gpu/operations.h"
#include "ops/gpu/trial.h"
#include "tensor/packed.h"

namespace packmul::detail::gpu {
namespace {

using cuda::can_encode;
using cuda::DeviceEncoding;

using MakeEncoding = Encoding(const ArrayView& x, std::string_view format,
                              const QuantizeOptions& options);

Encoding real_encoding(const ArrayView& w, std::string_view format,
                       const QuantizeOptions& options) {
  return make_encoding("quantize", w, format, options);
}

// Given a tensor scale, making an encoding reads no data.
DeviceEncoding device_encoding(MakeEncoding* make, const ArrayView& x, std::string_view format,
                               QuantizeOptions options) {
  const bool needs_peak = find_format(format).has_tensor_scale() && !options.tensor_scale;
  if (needs_peak) options.tensor_scale = 1;
  return {make(x, format, options), needs_peak};
}

Spec quantized_spec(const Encoding& encoding, bool double_quant) {
  return double_quant ? with_nested_scales(encoding.spec) : encoding.spec;
}

// Rows of 100 end in a short group.
Trial::Input trial_input(Trial& trial, DType dtype) {
  return trial.floats(dtype, {kTrialRows, 100});
}

QuantizeOptions trial_options(QuantizeOptions options) {
  options.group_size = 32;
  options.axis = -1;
  return options;
}

void quantize_on_host(Queue& queue, const ArrayView& w, std::string_view format,
                      const QuantizeOptions& options, void* bytes) {
  const QuantizedTensor q = packmul::quantize(download(queue, w).view(), format, options);
  queue.write(bytes, q.packed().at(0), q.nbytes());
}

// Calls `fill` with an array like `out`, and copies that to the device.
template <class Fill>
void fill_on_host(Queue& queue, const MutableArrayView& out, const Fill& fill) {
  queue.check_can_wait("fake_quantize", "run this method on the CPU");
  const Array result(out.dtype, out.shape);
  fill(result.mutable_view());
  if (result.nbytes() > 0) queue.write(out.data, result.data(), result.nbytes());
}

}  // namespace

Spec spec_of_quantized(const ArrayView& w, std::string_view format,
                       const QuantizeOptions& options) {
  return quantized_spec(device_encoding(real_encoding, w, format, options).encoding,
                        options.double_quant);
}

void quantize(Queue& queue, const ArrayView& w, std::string_view format,
              const QuantizeOptions& options, void* bytes) {
  const DeviceEncoding how = device_encoding(real_encoding, w, format, options);
  const Geometry geometry(quantized_spec(how.encoding, options.double_quant));
  check_addresses("quantize", {w});
  check_address("quantize", {&geometry, bytes});
  queue.check_can_wait("quantize", "learn whether the values were finite");
  if (!can_encode(queue.backend(), how.encoding) || element_count(w.shape) == 0) {
    quantize_on_host(queue, w, format, options, bytes);
    return;
  }

  Job job(queue);
  const void* fault = cuda::add_quantize(job, how, w, geometry, bytes);
  run_once_tried(code_path("quantize", w.dtype, how.encoding.scale_rule, how.encoding.grid_rounding,
                           options.double_quant),
                 job, [&](Trial& trial) {
                   const auto small = trial_input(trial, w.dtype);
                   const QuantizeOptions settings = trial_options(options);
                   const QuantizedTensor expected =
                       packmul::quantize(small.host.view(), format, settings);
                   const auto result = trial.output(DType::kUInt8, {expected.nbytes()}, 0);
                   copy_bytes(result.expected.data, expected.packed().at(0), expected.nbytes());
                   cuda::add_quantize(
                       trial.job, device_encoding(real_encoding, small.device, format, settings),
                       small.device, expected.packed().geometry(), result.actual.data);
                 });
  int32_t refused = 0;
  queue.read(&refused, fault, sizeof refused);
  // The CPU finds the first bad value, and says what is wrong with it.
  if (refused != 0) quantize_on_host(queue, w, format, options, bytes);
}

void fake_quantize(Queue& queue, const ArrayView& x, std::string_view format,
                   const MutableArrayView& out, const QuantizeOptions& options) {
  const DeviceEncoding how = device_encoding(fake_encoding, x, format, options);
  check_like(x, "out", out.dtype, out.shape);
  check_addresses("fake_quantize", {x, readable(out)});
  if (!can_encode(queue.backend(), how.encoding)) {
    fill_on_host(queue, out, [&](const MutableArrayView& result) {
      packmul::fake_quantize(download(queue, x).view(), format, result, options);
    });
    return;
  }
  Job job(queue);
  cuda::add_fake_quantize(job, how, x, out.data);
  run_once_tried(
      code_path("fake_quantize", x.dtype, how.encoding.scale_rule), job, [&](Trial& trial) {
        const auto small = trial_input(trial, x.dtype);
        const QuantizeOptions settings = trial_options(options);
        const auto result = trial.output(x.dtype, small.host.shape(), 0);
        packmul::fake_quantize(small.host.view(), format, result.expected, settings);
        cuda::add_fake_quantize(trial.job,
                                device_encoding(fake_encoding, small.device, format, settings),
                                small.device, result.actual.data);
      });
}

void fake_quantize_backward(Queue& queue, const ArrayView& x, const ArrayView& grad,
                            std::string_view format, const MutableArrayView& out,
                            const QuantizeOptions& options, Role role) {
  const Encoding encoding = device_encoding(fake_encoding, x, format, options).encoding;
  check_like(x, "grad", grad.dtype, grad.shape);
  check_like(x, "out", out.dtype, out.shape);
  check_addresses("fake_quantize", {x, grad, readable(out)});
  if (encoding.method->backward == nullptr) {
    fail("fake_quantize",
         "only method 'brevitas' has a gradient of its own; pass grad on as it is");
  }
  if (!can_encode(queue.backend(), encoding)) {
    fill_on_host(queue, out, [&](const MutableArrayView& result) {
      packmul::fake_quantize_backward(download(queue, x).view(), download(queue, grad).view(),
                                      format, result, options, role);
    });
    return;
  }
  Job job(queue);
  cuda::add_brevitas_gradient(job, encoding, x, grad.data, role, out.data);
  run_once_tried(
      code_path("fake_quantize", x.dtype, encoding.scale_rule, role), job, [&](Trial& trial) {
        const auto small = trial_input(trial, x.dtype);
        const auto incoming = trial_input(trial, x.dtype);
        const QuantizeOptions settings = trial_options(options);
        const auto result = trial.output(x.dtype, small.host.shape(), 0);
        packmul::fake_quantize_backward(small.host.view(), incoming.host.view(), format,
                                        result.expected, settings, role);
        cuda::add_brevitas_gradient(trial.job, fake_encoding(small.device, format, settings),
                                    small.device, incoming.device.data, role, result.actual.data);
      });
}

}  // namespace packmul::detail::gpu
