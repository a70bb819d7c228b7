// The steps that decode packed tensors, and how arrays and tensors are described to any kernel.
#pragma once

#include "gpu/arguments.h"
#include "gpu/queue.h"
#include "tensor/geometry.h"

namespace packmul::detail::gpu {

/// A packed tensor on a device: the very bytes that the CPU holds, on a multiple of 16.
struct Resident {
  const Geometry* geometry;
  const void* bytes;

  const Spec& spec() const { return geometry->spec; }

  Variant variant(Kind kind, DType dtype = DType::kFloat32) const {
    Scales scales = spec().scales;
    scales.super_group = std::min<int64_t>(scales.super_group, 1);
    return {.kind = kind,
            .format = spec().format,
            .scales = scales,
            .dtype = dtype,
            .ordered = spec().is_ordered()};
  }
};

inline bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

template <class View>
ArrayArguments describe(const View& array) {
  return {static_cast<int64_t>(array.dtype), is_aligned(array.data)};
}

/// As in `WeightArguments`.
bool is_regular(const Geometry& geometry);

WeightArguments describe_weight(const Geometry& geometry);

void add_dequantize(Job& job, Resident weight, const MutableArrayView& out);

/// Of the held matrix.
struct Rectangle {
  int64_t first_row;
  int64_t rows;
  int64_t first_column;  ///< A multiple of 8.
  int64_t columns;
};

/// Decodes to a row-major matrix, in which what is too large for `dtype` becomes Inf.
void add_decode(Job& job, Resident weight, Rectangle part, DType dtype, void* out);

void add_embedding(Job& job, const ArrayView& ids, Resident table, const MutableArrayView& out);

/// The queue's fault word, or else somewhere harmless.
void* fault_word(Queue& queue);

}  // namespace packmul::detail::gpu
