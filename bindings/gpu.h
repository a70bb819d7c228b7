#pragma once

#include <nanobind/nanobind.h>

namespace packmul::bindings {

void bind_gpu(nanobind::module_& m);
void bind_gpu_probes(nanobind::module_& m);

}  // namespace packmul::bindings
