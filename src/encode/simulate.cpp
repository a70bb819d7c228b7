#include "encode/simulate.h"

#include "encode/encode.h"
#include "encode/groups.h"

namespace packmul::detail {
namespace {

// Groups that share a super scale can't be rounded one at a time.
void simulate_whole(Encoding encoding, const ArrayView& x, void* out) {
  encoding.allows_nan = true;
  const Parts parts = encode(encoding, x);
  const Scalings scalings(parts);
  for_each_group(encoding.spec, x, [&](const Work& work) {
    const Scaling scaling = is_finite(work.group) ? scalings[work.index] : Scaling{kNaN};
    const uint8_t* codes = parts.codes.data<uint8_t>() + work.slice.first;
    for (int64_t i = 0; i < work.slice.count; ++i) {
      work.floats[i] = decode(parts.table[codes[i * work.slice.stride]], scaling,
                              encoding.format().has_offset());
    }
    saturate(x.dtype, work.floats, work.slice.count);
    write_floats(out, x.dtype, work.slice, work.floats);
  });
}

}  // namespace

void simulate(const Encoding& given, const ArrayView& x, void* out) {
  if (given.spec.has_coded_scales()) {
    simulate_whole(given, x, out);
    return;
  }
  const Encoding encoding = given.prepared_for(x);
  const Format& format = encoding.format();
  Encoder* encoder = encoding.method->simulating().function;
  for_each_group(encoding.spec, x, [&](const Work& work) {
    if (is_finite(work.group)) {
      Scaling stored =
          narrow("fake_quantize", encoding.spec, work, encoder(encoding, work.group, work.codes));
      stored.scale *= encoding.constants.tensor_scale;
      for (int64_t i = 0; i < work.slice.count; ++i) {
        work.floats[i] = decode(format.table[work.codes[i]], stored, format.has_offset());
      }
      saturate(x.dtype, work.floats, work.slice.count);
    } else {
      std::fill_n(work.floats, work.slice.count, kNaN);
    }
    write_floats(out, x.dtype, work.slice, work.floats);
  });
}

void simulate_backward(const Encoding& encoding, const ArrayView& x, const void* grad, Role role,
                       void* out) {
  if (encoding.method->backward == nullptr) {
    copy_bytes(out, grad, element_count(x.shape) * size_of(x.dtype));
    return;
  }
  for_each_group(encoding.spec, x, [&](const Work& work) {
    if (is_finite(work.group)) {
      read_floats(grad, x.dtype, work.slice, work.floats);
      encoding.method->backward(encoding, work.group, role, work.codes, work.floats);
    } else {
      std::fill_n(work.floats, work.slice.count, kNaN);
    }
    write_floats(out, x.dtype, work.slice, work.floats);
  });
}

}  // namespace packmul::detail
