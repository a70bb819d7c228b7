#include "packmul/cuda.h"

#include "base/check.h"
#include "cuda/queue.h"
#include "ops/gpu/operations.h"
#include "tensor/packed.h"

namespace packmul::cuda {
namespace {

namespace gpu = detail::gpu;
using detail::cuda::Device;
using detail::cuda::StreamQueue;

// It outlives any stream, so it is not stream-ordered.
std::shared_ptr<void> allocate_on(const Device& device, int64_t bytes) {
  const Device::Scope scope(device);
  detail::cuda::Address address = 0;
  detail::cuda::check(detail::cuda::driver().cuMemAlloc_v2(&address, bytes), "cuMemAlloc");
  return {detail::cuda::pointer_to(address), [&device](void* pointer) {
            try {
              const Device::Scope freeing(device);
              detail::cuda::check(
                  detail::cuda::driver().cuMemFree_v2(detail::cuda::address_of(pointer)),
                  "cuMemFree");
            } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
              // The context is gone, as at exit, and its memory with it.
            }
          }};
}

}  // namespace

struct Access {
  static QuantizedTensor make(const std::shared_ptr<const detail::Geometry>& geometry, int device) {
    return {geometry, allocate_on(Device::at(device), geometry->nbytes), device};
  }

  static QuantizedTensor borrow(const TensorSpec& spec, const void* bytes, int device) {
    // NOLINTNEXTLINE(*-const-cast): only a tensor that is being made is written
    return {spec.geometry(), {std::shared_ptr<void>(), const_cast<void*>(bytes)}, device};
  }

  static void* bytes(const QuantizedTensor& q) { return q.bytes_.get(); }

  static gpu::Resident on(const Stream& stream, std::string_view op, const QuantizedTensor& q) {
    if (q.device_ != stream.device) {
      detail::fail(op, "the weight is on device ", q.device_, ", but the stream on ",
                   stream.device);
    }
    return {q.geometry_.get(), q.bytes_.get()};
  }
};

QuantizedTensor::QuantizedTensor(std::shared_ptr<const detail::Geometry> geometry,
                                 std::shared_ptr<void> bytes, int device)
    : geometry_(std::move(geometry)), bytes_(std::move(bytes)), device_(device) {}

QuantizedTensor::QuantizedTensor(const packmul::QuantizedTensor& q, const Stream& stream)
    : QuantizedTensor(Access::make(q.packed().shared_geometry(), stream.device)) {
  StreamQueue(stream).write(bytes_.get(), q.packed().at(0), nbytes());
}

packmul::QuantizedTensor QuantizedTensor::to_host(const Stream& stream) const {
  const std::shared_ptr<std::byte> copy = detail::allocate(nbytes());
  StreamQueue(stream).read(copy.get(), Access::on(stream, "to_host", *this).bytes, nbytes());
  return packmul::QuantizedTensor(std::make_shared<const detail::Packed>(geometry_, copy));
}

const Format& QuantizedTensor::format() const { return *geometry_->spec.format; }
const Shape& QuantizedTensor::shape() const { return geometry_->spec.shape; }
int64_t QuantizedTensor::nbytes() const { return geometry_->nbytes; }

QuantizedTensor borrow(const TensorSpec& spec, const void* bytes, int device) {
  return Access::borrow(spec, bytes, device);
}

void synchronize(const Stream& stream) { StreamQueue(stream).finish(); }

QuantizedTensor quantize(const Stream& stream, const ArrayView& w, std::string_view format,
                         const QuantizeOptions& options) {
  StreamQueue queue(stream);
  QuantizedTensor q = Access::make(
      std::make_shared<const detail::Geometry>(gpu::spec_of_quantized(w, format, options)),
      stream.device);
  gpu::quantize(queue, w, format, options, Access::bytes(q));
  return q;
}

void fake_quantize(const Stream& stream, const ArrayView& x, std::string_view format,
                   const MutableArrayView& out, const QuantizeOptions& options) {
  StreamQueue queue(stream);
  gpu::fake_quantize(queue, x, format, out, options);
}

void fake_quantize_backward(const Stream& stream, const ArrayView& x, const ArrayView& grad,
                            std::string_view format, const MutableArrayView& out,
                            const QuantizeOptions& options, Role role) {
  StreamQueue queue(stream);
  gpu::fake_quantize_backward(queue, x, grad, format, out, options, role);
}

void dequantize(const Stream& stream, const QuantizedTensor& q, const MutableArrayView& out) {
  StreamQueue queue(stream);
  gpu::dequantize(queue, Access::on(stream, "dequantize", q), out);
}

void embedding(const Stream& stream, const ArrayView& ids, const QuantizedTensor& q,
               const MutableArrayView& out) {
  StreamQueue queue(stream);
  gpu::embedding(queue, ids, Access::on(stream, "embedding", q), out);
}

void linear(const Stream& stream, const ArrayView& x, const QuantizedTensor& q,
            const MutableArrayView& out, const std::optional<ArrayView>& bias) {
  StreamQueue queue(stream);
  gpu::multiply(queue, Product::kLinear, x, Access::on(stream, "linear", q), out, bias);
}

void matmul(const Stream& stream, const ArrayView& x, const QuantizedTensor& q,
            const MutableArrayView& out) {
  StreamQueue queue(stream);
  gpu::multiply(queue, Product::kMatmul, x, Access::on(stream, "matmul", q), out, std::nullopt);
}

Plan plan(const QuantizedTensor& q, int64_t rows, DType dtype, Product product) {
  const Stream stream{q.device()};
  StreamQueue queue(stream);
  return gpu::plan(queue, *Access::on(stream, "plan", q).geometry, rows, dtype, Precision::kExact,
                   product);
}

void gmm(const Stream& stream, const ArrayView& lhs, const ArrayView& rhs,
         const ArrayView& group_sizes, const MutableArrayView& out, const GmmOptions& options) {
  StreamQueue queue(stream);
  gpu::gmm(queue, lhs, rhs, group_sizes, out, options);
}

void gmm(const Stream& stream, const ArrayView& lhs, const QuantizedTensor& rhs,
         const ArrayView& group_sizes, const MutableArrayView& out, const GmmOptions& options) {
  StreamQueue queue(stream);
  gpu::gmm(queue, lhs, Access::on(stream, "gmm", rhs), group_sizes, out, options);
}

void tgmm(const Stream& stream, const ArrayView& lhs, const ArrayView& rhs,
          const ArrayView& group_sizes, const MutableArrayView& out, const TgmmOptions& options) {
  StreamQueue queue(stream);
  gpu::tgmm(queue, lhs, rhs, group_sizes, out, options);
}

}  // namespace packmul::cuda
