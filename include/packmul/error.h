#pragma once

#include <stdexcept>

namespace packmul {

/// Bad input. The message names the operation, the rule and the value received.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// An array of the wrong element type.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// A GPU, its driver or its compiler failed, or a kernel disagreed with the CPU.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace packmul
