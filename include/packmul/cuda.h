// The operations of the other headers, on an NVIDIA GPU. This needs none of CUDA's headers, and
// opens its libraries only when called.
//
// Every array is device memory that starts on a multiple of its element's size. A call queues its
// work on the stream and returns. Only `quantize`, the copies and a kernel's first use wait.
//
// Bad ids and group sizes can't be seen without waiting. They make the results NaN, and the next
// call on that device after their kernel has run throws.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "packmul/borrow.h"
#include "packmul/cuda_stream.h"
#include "packmul/grouped.h"
#include "packmul/ops.h"
#include "packmul/quantize.h"

namespace packmul::cuda {

/// An immutable `packmul::QuantizedTensor` on a GPU. Copies share it, and the last one must outlive
/// the work that reads it.
class QuantizedTensor {
 public:
  QuantizedTensor(const packmul::QuantizedTensor& q, const Stream& stream);
  packmul::QuantizedTensor to_host(const Stream& stream) const;

  int device() const { return device_; }
  const Format& format() const;
  const Shape& shape() const;
  int64_t nbytes() const;
  TensorSpec spec() const { return TensorSpec(geometry_); }
  /// The device's copy of `resident_bytes`.
  const void* data() const { return bytes_.get(); }

 private:
  friend struct Access;
  QuantizedTensor(std::shared_ptr<const detail::Geometry> geometry, std::shared_ptr<void> bytes,
                  int device);

  std::shared_ptr<const detail::Geometry> geometry_;
  std::shared_ptr<void> bytes_;
  int device_;
};

/// A tensor that reads `spec.nbytes()` of someone else's device memory, on a multiple of 16, and is
/// valid for as long as they are.
QuantizedTensor borrow(const TensorSpec& spec, const void* bytes, int device);

/// Waits for the stream, and throws if any of its kernels met bad input.
void synchronize(const Stream& stream);

QuantizedTensor quantize(const Stream& stream, const ArrayView& w, std::string_view format,
                         const QuantizeOptions& options = {});
void fake_quantize(const Stream& stream, const ArrayView& x, std::string_view format,
                   const MutableArrayView& out, const QuantizeOptions& options = {});
/// Only for method "brevitas". Any other's gradient is `grad` itself.
void fake_quantize_backward(const Stream& stream, const ArrayView& x, const ArrayView& grad,
                            std::string_view format, const MutableArrayView& out,
                            const QuantizeOptions& options = {}, Role role = Role::kWeight);

void dequantize(const Stream& stream, const QuantizedTensor& q, const MutableArrayView& out);
void embedding(const Stream& stream, const ArrayView& ids, const QuantizedTensor& q,
               const MutableArrayView& out);

void linear(const Stream& stream, const ArrayView& x, const QuantizedTensor& q,
            const MutableArrayView& out, const std::optional<ArrayView>& bias = std::nullopt);
void matmul(const Stream& stream, const ArrayView& x, const QuantizedTensor& q,
            const MutableArrayView& out);
/// For activations of `dtype`.
Plan plan(const QuantizedTensor& q, int64_t rows, DType dtype, Product product = Product::kLinear);

void gmm(const Stream& stream, const ArrayView& lhs, const ArrayView& rhs,
         const ArrayView& group_sizes, const MutableArrayView& out, const GmmOptions& options = {});
void gmm(const Stream& stream, const ArrayView& lhs, const QuantizedTensor& rhs,
         const ArrayView& group_sizes, const MutableArrayView& out, const GmmOptions& options = {});
void tgmm(const Stream& stream, const ArrayView& lhs, const ArrayView& rhs,
          const ArrayView& group_sizes, const MutableArrayView& out,
          const TgmmOptions& options = {});

}  // namespace packmul::cuda
