#pragma once

#include <nanobind/nanobind.h>

#include "base/threads.h"

namespace packmul::bindings {

/// For the length of a call that can take many seconds: the interpreter's lock is let go, and
/// Ctrl-C still gets through.
class Interruptible {
  nanobind::gil_scoped_release release_;
  detail::Polling polling_{[] {
    const nanobind::gil_scoped_acquire lock;
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
  }};
};

}  // namespace packmul::bindings
