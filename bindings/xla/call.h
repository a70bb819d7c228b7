// One call from XLA, as `_fronts/jax/calls.py` lays it out.
//
// Operand NAME is at the position that the attribute `at_NAME` gives. The attribute `rank` is that
// of the result without `vmap`, which puts as many more axes in front of every array. On those an
// operand that is not mapped has the length 1.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "abi.h"
#include "packmul/array.h"
#include "packmul/borrow.h"

namespace packmul::bindings::xla {

class Call {
 public:
  explicit Call(const Frame& frame);

  /// Calls `run()` for each mapped index, at which the arrays below then are. `rows` may name an
  /// operand whose leading axes are the result's. If only that one is mapped, once is enough.
  template <class Run>
  void for_each_index(std::string_view rows, const Run& run) {
    if (const auto at = position(rows); at && only_maps(rows)) whole_ = &operand(*at);
    const int64_t count = whole_ != nullptr ? 1 : element_count(mapped_);
    for (index_ = 0; index_ < count; ++index_) run();
  }

  std::optional<ArrayView> find(std::string_view name) const;
  ArrayView operator[](std::string_view name) const;
  MutableArrayView result() const { return view(*frame_.results.buffers[0]); }

  /// Empty if there is none.
  std::string text(std::string_view name) const;
  std::optional<int64_t> integer(std::string_view name) const;
  std::optional<float> real(std::string_view name) const;
  bool flag(std::string_view name) const { return integer(name).value_or(0) != 0; }
  /// From the attribute `spec`.
  TensorSpec spec() const;

 private:
  const void* attribute(std::string_view name, AttributeKind kind) const;
  const void* scalar(std::string_view name, Type type) const;
  std::optional<int64_t> position(std::string_view name) const;
  const Buffer& operand(int64_t position) const;
  bool only_maps(std::string_view name) const;
  MutableArrayView view(const Buffer& buffer) const;

  const Frame& frame_;
  Shape mapped_;
  int64_t index_ = 0;
  const Buffer* whole_ = nullptr;
};

}  // namespace packmul::bindings::xla
