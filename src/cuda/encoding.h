// The steps that round floats into a format.
#pragma once

#include "encode/method.h"
#include "gpu/products.h"

namespace packmul::detail::cuda {

/// An encoding whose tensor is on the device, where the host can't take its statistics.
struct DeviceEncoding {
  Encoding encoding;
  bool needs_peak = false;  ///< Its constants are still to be found.
};

/// Whether the steps below can run this encoding there. If not, the CPU has to.
bool can_encode(const gpu::Backend& backend, const Encoding& encoding);

/// Fills `bytes`. Gives a word that ends up nonzero if the CPU would have refused the values.
const void* add_quantize(gpu::Job& job, const DeviceEncoding& how, const ArrayView& w,
                         const Geometry& geometry, void* bytes);

void add_fake_quantize(gpu::Job& job, const DeviceEncoding& how, const ArrayView& x, void* out);

void add_brevitas_gradient(gpu::Job& job, const Encoding& encoding, const ArrayView& x,
                           const void* grad, Role role, void* out);

/// Rounds a factor of `gmm`, in scratch memory.
gpu::Operand add_rounding(gpu::Job& job, const Encoding& encoding, const ArrayView& x);

}  // namespace packmul::detail::cuda
