// Operations on quantized tensors. Each writes all of `out`, which must not overlap an input.
// Activations are float32, float16 or bfloat16, and sums are float32.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "packmul/array.h"
#include "packmul/tensor.h"

namespace packmul {

enum class Precision : uint8_t {
  kExact,  ///< Activations stay in float.
  kFast,   ///< Activations and weights may be rounded to 8 bits.
};

/// Decodes in float32 and narrows once, saturating, to the float type of `out`.
void dequantize(const QuantizedTensor& q, const MutableArrayView& out);

/// `out[..., n] = x[..., k] @ W[n, k].T + bias[n]`.
void linear(const ArrayView& x, const QuantizedTensor& q, const MutableArrayView& out,
            const std::optional<ArrayView>& bias = std::nullopt,
            Precision precision = Precision::kExact);

/// `out[..., k] = x[..., n] @ W[n, k]`, which is also the gradient of `linear`.
void matmul(const ArrayView& x, const QuantizedTensor& q, const MutableArrayView& out,
            Precision precision = Precision::kExact);

/// `out[..., :] = W[ids[...], :]`, decoding only those rows. `ids` are int32 or int64.
void embedding(const ArrayView& ids, const QuantizedTensor& q, const MutableArrayView& out);

enum class Product : uint8_t { kLinear, kMatmul };

/// What a product will run.
struct Plan {
  std::string isa;
  std::string kernel;
  Precision precision = Precision::kExact;  ///< What it really computes in.
  std::string note;                         ///< Why, where that is slower than asked for.
};

/// For a 3-D tensor, `kLinear` means `gmm` with `transpose_rhs`, and `rows` those of one group.
Plan plan(const QuantizedTensor& q, int64_t rows, Precision precision = Precision::kExact,
          Product product = Product::kLinear);

}  // namespace packmul
