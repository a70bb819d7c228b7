#pragma once

#include <nanobind/nanobind.h>

namespace packmul::bindings {

void bind_exchange(nanobind::module_& m);

}  // namespace packmul::bindings
