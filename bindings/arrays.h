// Arrays crossing to and from Python. They come in through DLPack or the buffer protocol, and go
// out as NumPy arrays. NumPy can pass no bfloat16 either way, so uint16 stands in for it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>

#include "packmul/array.h"

namespace packmul::bindings {

namespace nb = nanobind;

using Input = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using Output = nb::ndarray<nb::c_contig, nb::device::cpu>;
using NumPy = nb::ndarray<nb::numpy>;

ArrayView view_of(const Input& array);
MutableArrayView view_of(const Output& array);
NumPy to_numpy(const Array& array);

/// Any CPU array that speaks DLPack, as a NumPy view.
nb::ndarray<nb::numpy, nb::ro> view_as_numpy(const nb::ndarray<nb::ro, nb::device::cpu>& array);

std::optional<DType> find_dtype(nb::dlpack::dtype dtype);
DType dtype_named(std::string_view name);

/// A Python object that keeps `value` alive.
template <class T>
nb::capsule owner_of(const T& value) {
  return {new T(value), [](void* held) noexcept { delete static_cast<T*>(held); }};
}

}  // namespace packmul::bindings
