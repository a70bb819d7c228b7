#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>
#include <utility>

#include "base/threads.h"

namespace packmul::bindings {

/// For the length of a call that can take many seconds: the interpreter's lock is let go, and
/// Ctrl-C still gets through.
class Interruptible {
 public:
  Interruptible() : outer_(std::exchange(released(), PyEval_SaveThread())) {}
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible() { take_lock(std::exchange(released(), outer_)); }

 private:
  static PyThreadState*& released() {
    thread_local PyThreadState* state = nullptr;
    return state;
  }

  // While it exits, Python ends a daemon thread that asks for the lock by unwinding its stack,
  // which would abort in a destructor or a `catch`. So the thread waits here for the process to
  // end.
  [[gnu::noinline]] static void take_lock(PyThreadState* state) {
    struct Guard {
      bool unwinding = true;
      ~Guard() {
        while (unwinding) pause();  // NOLINT(bugprone-infinite-loop)
      }
    } guard;
    PyEval_RestoreThread(state);
    guard.unwinding = false;
  }

  static void check_signals() {
    take_lock(released());
    std::exception_ptr error;
    if (PyErr_CheckSignals() != 0) error = std::make_exception_ptr(nanobind::python_error());
    PyEval_SaveThread();
    if (error) std::rethrow_exception(error);
  }

  PyThreadState* outer_;
  detail::Polling polling_{&check_signals};
};

}  // namespace packmul::bindings
