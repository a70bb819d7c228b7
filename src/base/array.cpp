#include "packmul/array.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/check.h"
#include "base/memory.h"

namespace packmul {
namespace {

struct TypeFacts {
  std::string_view name;
  int64_t size;
};

// In the order of DType.
constexpr std::array<TypeFacts, 9> kTypes{{
    {"float32", 4},
    {"float16", 2},
    {"bfloat16", 2},
    {"float64", 8},
    {"uint8", 1},
    {"int8", 1},
    {"uint32", 4},
    {"int32", 4},
    {"int64", 8},
}};

}  // namespace

std::string_view name_of(DType dtype) { return kTypes.at(static_cast<size_t>(dtype)).name; }
int64_t size_of(DType dtype) { return kTypes.at(static_cast<size_t>(dtype)).size; }

int64_t element_count(const Shape& shape) {
  // The limit leaves room to pad and to count in bits. Zeros count as ones towards it, so that
  // the product of any of the lengths is safe too.
  constexpr int64_t kLimit = int64_t{1} << 56;
  int64_t product = 1;
  bool empty = false;
  for (const int64_t length : shape) {
    if (length < 0 || __builtin_mul_overflow(product, std::max<int64_t>(length, 1), &product) ||
        product > kLimit) {
      detail::fail("shape", shape, " has a negative length or over 2^56 elements");
    }
    empty = empty || length == 0;
  }
  return empty ? 0 : product;
}

Array::Array(DType dtype, Shape shape)
    : data_(detail::allocate(element_count(shape) * size_of(dtype))),
      dtype_(dtype),
      shape_(std::move(shape)) {}

Array::Array(const ArrayView& source) : Array(source.dtype, source.shape) {
  detail::copy_bytes(data(), source.data, nbytes());
}

Array Array::relabel(DType dtype, Shape shape) const {
  Array other = *this;
  other.dtype_ = dtype;
  other.shape_ = std::move(shape);
  if (other.nbytes() != nbytes()) {
    detail::fail("relabel", dtype, other.shape_, " does not cover ", nbytes(), " bytes");
  }
  return other;
}

}  // namespace packmul
