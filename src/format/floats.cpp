#include "format/floats.h"

namespace packmul::detail {
namespace {

// Calls `visit(i, position)`, with a loop of its own for the case that vectorizes.
template <class Visit>
void walk(Slice slice, Visit visit) {
  if (slice.stride == 1) {
    for (int64_t i = 0; i < slice.count; ++i) visit(i, slice.first + i);
  } else {
    for (int64_t i = 0; i < slice.count; ++i) visit(i, slice.first + i * slice.stride);
  }
}

}  // namespace

void read_floats(const void* array, DType dtype, Slice slice, float* values) {
  if (dtype == DType::kFloat16) {
    walk(slice, [=](int64_t i, int64_t at) { values[i] = from_f16(load<uint16_t>(array, at)); });
  } else if (dtype == DType::kBFloat16) {
    walk(slice, [=](int64_t i, int64_t at) { values[i] = from_bf16(load<uint16_t>(array, at)); });
  } else {
    walk(slice, [=](int64_t i, int64_t at) { values[i] = load<float>(array, at); });
  }
}

void write_floats(void* array, DType dtype, Slice slice, const float* values) {
  if (dtype == DType::kFloat16) {
    walk(slice, [=](int64_t i, int64_t at) { store(array, at, to_f16(values[i])); });
  } else if (dtype == DType::kBFloat16) {
    walk(slice, [=](int64_t i, int64_t at) { store(array, at, to_bf16(values[i])); });
  } else {
    walk(slice, [=](int64_t i, int64_t at) { store(array, at, values[i]); });
  }
}

void saturate(DType dtype, float* values, int64_t count) {
  if (dtype == DType::kFloat32) return;
  const float limit = dtype == DType::kFloat16 ? from_f16(0x7BFF) : from_bf16(0x7F7F);
  for (int64_t i = 0; i < count; ++i) {
    const float magnitude = std::abs(values[i]);
    const float clamped = std::copysign(limit, values[i]);
    values[i] = magnitude > limit && magnitude < kInfinity ? clamped : values[i];
  }
}

}  // namespace packmul::detail
