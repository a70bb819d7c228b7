#include "cpu/decode.h"

#include "ops/checks.h"

namespace packmul {

void dequantize(const QuantizedTensor& q, const MutableArrayView& out) {
  detail::check_dequantize(q.packed().spec(), out);
  detail::cpu::dequantize(q.packed(), out);
}

void embedding(const ArrayView& ids, const QuantizedTensor& q, const MutableArrayView& out) {
  detail::check_embedding(ids, q.packed().spec(), out);
  detail::cpu::embedding(q.packed(), detail::read_ids(ids, q.packed().spec()), out);
}

}  // namespace packmul
