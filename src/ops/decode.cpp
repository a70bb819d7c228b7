#include "cpu/decode.h"

#include <vector>

#include "base/check.h"
#include "packmul/ops.h"

namespace packmul {

using detail::fail;

void dequantize(const QuantizedTensor& q, const MutableArrayView& out) {
  detail::check_float("dequantize", "the result", out.dtype);
  detail::check_shape("dequantize", "out", out.shape, q.shape());
  detail::cpu::dequantize(q.packed(), out);
}

void embedding(const ArrayView& ids, const QuantizedTensor& q, const MutableArrayView& out) {
  if (q.shape().size() != 2) fail("embedding", "the table must have 2 axes, not shape ", q.shape());
  const std::vector<int64_t> rows = detail::read_integers("embedding", "ids", ids);
  Shape expected = ids.shape;
  expected.push_back(q.shape()[1]);
  detail::check_float("embedding", "the result", out.dtype);
  detail::check_shape("embedding", "out", out.shape, expected);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (rows[i] < 0 || rows[i] >= q.shape()[0]) {
      fail("embedding", "id ", rows[i], " at index ", detail::unravel(i, ids.shape),
           " is outside the table of ", q.shape()[0], " rows");
    }
  }
  detail::cpu::embedding(q.packed(), rows, out);
}

}  // namespace packmul
