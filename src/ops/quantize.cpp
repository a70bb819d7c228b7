#include "packmul/quantize.h"

#include "encode/encode.h"
#include "encode/simulate.h"
#include "ops/checks.h"
#include "tensor/packed.h"

namespace packmul {

using detail::check_like;
using detail::fake_encoding;

QuantizedTensor quantize(const ArrayView& w, std::string_view format,
                         const QuantizeOptions& options) {
  const detail::Encoding encoding = detail::make_encoding("quantize", w, format, options);
  return detail::pack(detail::encode(encoding, w, options.double_quant));
}

void fake_quantize(const ArrayView& x, std::string_view format, const MutableArrayView& out,
                   const QuantizeOptions& options) {
  const detail::Encoding encoding = fake_encoding(x, format, options);
  check_like(x, "out", out.dtype, out.shape);
  detail::simulate(encoding, x, out.data);
}

void fake_quantize_backward(const ArrayView& x, const ArrayView& grad, std::string_view format,
                            const MutableArrayView& out, const QuantizeOptions& options,
                            Role role) {
  const detail::Encoding encoding = fake_encoding(x, format, options);
  check_like(x, "grad", grad.dtype, grad.shape);
  check_like(x, "out", out.dtype, out.shape);
  detail::simulate_backward(encoding, x, grad.data, role, out.data);
}

}  // namespace packmul
