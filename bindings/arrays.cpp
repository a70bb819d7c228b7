#include "arrays.h"

#include <array>
#include <vector>

#include "base/check.h"

namespace packmul::bindings {
namespace {

constexpr nb::dlpack::dtype kBFloat16{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};
constexpr nb::dlpack::dtype kFloat16{static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};

// In the order of DType.
constexpr std::array kCarriers{nb::dtype<float>(),    kFloat16,
                               nb::dtype<uint16_t>(), nb::dtype<double>(),
                               nb::dtype<uint8_t>(),  nb::dtype<int8_t>(),
                               nb::dtype<uint32_t>(), nb::dtype<int32_t>(),
                               nb::dtype<int64_t>()};

DType dtype_of(nb::dlpack::dtype dtype) {
  if (const auto found = find_dtype(dtype)) return *found;
  detail::fail<TypeError>("packmul", "can't use an array of DLPack type ", int{dtype.code},
                          " with ", int{dtype.bits}, " bits");
}

template <class View, class NdArray>
View make_view(const NdArray& array) {
  return {array.data(), dtype_of(array.dtype()),
          Shape(array.shape_ptr(), array.shape_ptr() + array.ndim())};
}

}  // namespace

std::optional<DType> find_dtype(nb::dlpack::dtype dtype) {
  if (dtype == kBFloat16) return DType::kBFloat16;
  for (size_t i = 0; i < kCarriers.size(); ++i) {
    if (dtype == kCarriers.at(i)) return static_cast<DType>(i);
  }
  return std::nullopt;
}

ArrayView view_of(const Input& array) { return make_view<ArrayView>(array); }
MutableArrayView view_of(const Output& array) { return make_view<MutableArrayView>(array); }

NumPy to_numpy(const Array& array) {
  const std::vector<size_t> shape(array.shape().begin(), array.shape().end());
  return {array.data(),    shape.size(), shape.data(),
          owner_of(array), nullptr,      kCarriers.at(static_cast<size_t>(array.dtype()))};
}

nb::ndarray<nb::numpy, nb::ro> view_as_numpy(const nb::ndarray<nb::ro, nb::device::cpu>& array) {
  if (array.dtype() == nb::dtype<uint16_t>()) {
    detail::fail<TypeError>("packmul", "can't use an array of uint16");
  }
  const std::vector<size_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  return {array.data(),       shape.size(),
          shape.data(),       owner_of(array),
          array.stride_ptr(), array.dtype() == kBFloat16 ? nb::dtype<uint16_t>() : array.dtype()};
}

DType dtype_named(std::string_view name) {
  for (size_t i = 0; i < kCarriers.size(); ++i) {
    if (name_of(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  detail::fail<TypeError>("packmul", "can't use the type ", name);
}

}  // namespace packmul::bindings
