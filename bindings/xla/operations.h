// Each operation, on the arrays of a call from XLA.
#pragma once

#include <array>
#include <string_view>

#include "call.h"
#include "gpu/queue.h"

namespace packmul::bindings::xla {

struct Operation {
  std::string_view name;
  /// On the CPU there is no queue.
  void (*run)(const Call& call, detail::gpu::Queue* queue);
  /// For `Call::for_each_index`.
  std::string_view rows = {};
};

inline constexpr int kOperationCount = 9;
const std::array<Operation, kOperationCount>& operations();

}  // namespace packmul::bindings::xla
