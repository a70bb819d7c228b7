#pragma once

#include <nanobind/nanobind.h>

namespace packmul::bindings {

void bind_calibration(nanobind::module_& m);

}  // namespace packmul::bindings
