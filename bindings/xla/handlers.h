#pragma once

#include <nanobind/nanobind.h>

namespace packmul::bindings {

void bind_xla(nanobind::module_& m);

}  // namespace packmul::bindings
