// The steps that round floats into a format. Only CUDA has them.
#pragma once

#include "gpu/products.h"

namespace packmul::detail::gpu {

/// An encoding whose tensor is on the device, where the host can't take its statistics.
struct DeviceEncoding {
  Encoding encoding;
  bool needs_peak = false;  ///< Its constants are still to be found.
};

bool can_encode(Backend backend, const Encoding& encoding);

/// The spec of what `quantize` makes.
Spec quantized_spec(const Encoding& encoding, bool double_quant);

/// Fills `bytes`. Gives a word that ends up nonzero if the CPU would have refused the values.
const void* add_quantize(Job& job, const DeviceEncoding& how, const ArrayView& w,
                         const Geometry& geometry, void* bytes);

void add_fake_quantize(Job& job, const DeviceEncoding& how, const ArrayView& x, void* out);

void add_brevitas_gradient(Job& job, const Encoding& encoding, const ArrayView& x, const void* grad,
                           Role role, void* out);

/// Rounds a factor of `gmm`, in scratch memory. On Metal, that is done at once, by the CPU.
Operand add_rounding(Job& job, const Encoding& encoding, const ArrayView& x);

}  // namespace packmul::detail::gpu
