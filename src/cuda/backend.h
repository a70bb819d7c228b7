#pragma once

#include "gpu/backend.h"

namespace packmul::detail::cuda {

const gpu::Backend& backend();

}  // namespace packmul::detail::cuda
