#include "packmul/quantize.h"

#include "encode/groups.h"
#include "ops/checks.h"
#include "tensor/packed.h"

namespace packmul {

using detail::check_like;
using detail::fake_encoding;

QuantizedTensor quantize(const ArrayView& w, std::string_view format,
                         const QuantizeOptions& options) {
  const detail::Encoding encoding = detail::make_encoding("quantize", w, format, options);
  if (options.double_quant && encoding.encoder == detail::encode_search) {
    // Which scales a group can have is known only once they have been nested.
    detail::Parts parts = detail::encode_by_default(encoding, w, true);
    detail::improve(detail::informed_by(w, encoding), w, {0, parts.scales.size()}, parts);
    return detail::pack(parts);
  }
  detail::Parts parts = detail::encode(encoding, w);
  if (options.double_quant) detail::nest_scales(encoding, parts);
  return detail::pack(parts);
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
