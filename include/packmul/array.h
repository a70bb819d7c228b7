// Plain arrays: dense and row-major, at any alignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace packmul {

enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kUInt8,
  kInt8,
  kUInt32,
  kInt32,
  kInt64,
};

using Shape = std::vector<int64_t>;

/// NumPy's name for the type, such as "bfloat16".
std::string_view name_of(DType dtype);
/// Bytes in one element.
int64_t size_of(DType dtype);
/// The number of elements. Throws if a length is negative or the product is beyond 2^56.
int64_t element_count(const Shape& shape);

/// Someone else's memory, to be read.
struct ArrayView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
};

/// Someone else's memory, to be written.
struct MutableArrayView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
};

/// An array that owns its memory. Copies share it.
class Array {
 public:
  Array() = default;
  /// Uninitialized.
  Array(DType dtype, Shape shape);
  /// A copy of `source`.
  explicit Array(const ArrayView& source);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return element_count(shape_); }
  int64_t nbytes() const { return size() * size_of(dtype_); }

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(data_.get());
  }

  /// The same bytes under another type and shape, which must cover them exactly.
  Array relabel(DType dtype, Shape shape) const;

  ArrayView view() const { return {data_.get(), dtype_, shape_}; }
  MutableArrayView mutable_view() const { return {data_.get(), dtype_, shape_}; }

 private:
  std::shared_ptr<std::byte> data_;
  DType dtype_ = DType::kFloat32;
  Shape shape_{0};
};

}  // namespace packmul
