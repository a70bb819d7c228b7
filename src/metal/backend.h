#pragma once

#include "gpu/backend.h"

namespace packmul::detail::metal {

const gpu::Backend& backend();

}  // namespace packmul::detail::metal
