// Raising errors that name the operation, the rule and the value.
#pragma once

#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "packmul/array.h"
#include "packmul/error.h"

namespace packmul::detail {

template <class T>
void print(std::ostream& stream, const T& value) {
  stream << value;
}
void print(std::ostream& stream, DType dtype);
void print(std::ostream& stream, const Shape& shape);

template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (print(stream, pieces), ...);
  return stream.str();
}

template <class E = Error, class... Pieces>
[[noreturn]] void fail(std::string_view op, const Pieces&... pieces) {
  throw E(concat(op, ": ", pieces...));
}

/// The position of `name` among `choices`, ignoring case. `what` is a noun, such as "format".
size_t choose(std::string_view op, std::string_view what, std::string_view name,
              std::span<const std::string_view> choices);

/// The three types that weights and activations come in.
inline bool is_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

void check_float(std::string_view op, std::string_view what, DType dtype);
void check_integer(std::string_view op, std::string_view what, DType dtype);
void check_shape(std::string_view op, std::string_view what, const Shape& shape,
                 const Shape& expected);

/// The elements of an array that must be int32 or int64.
std::vector<int64_t> read_integers(std::string_view op, std::string_view what,
                                   const ArrayView& array);

/// The coordinates of the element at row-major position `flat`.
Shape unravel(int64_t flat, const Shape& shape);

}  // namespace packmul::detail
