#include "decoder/weights.h"

#include "cpu/decode.h"
#include "format/floats.h"

namespace packmul::detail::lm {

const Shape& shape_of(const Weight& weight) {
  const auto* packed = std::get_if<QuantizedTensor>(&weight);
  return packed != nullptr ? packed->shape() : std::get<ArrayView>(weight).shape;
}

int64_t inputs_of(const Linear& linear) {
  return shape_of(linear.weight).rbegin()[linear.transposed ? 1 : 0];
}

int64_t outputs_of(const Linear& linear) {
  return shape_of(linear.weight).rbegin()[linear.transposed ? 0 : 1];
}

int64_t outputs_of(std::span<const Linear> linears) {
  int64_t outputs = 0;
  for (const Linear& linear : linears) outputs += outputs_of(linear);
  return outputs;
}

std::vector<float> floats_of(const std::optional<ArrayView>& array) {
  if (!array) return {};
  std::vector<float> values(element_count(array->shape));
  read_floats(array->data, array->dtype, {0, std::ssize(values)}, values.data());
  return values;
}

void read_row(const Weight& table, int64_t row, float* out) {
  if (const auto* packed = std::get_if<QuantizedTensor>(&table)) {
    cpu::embedding(packed->packed(), {&row, 1}, {out, DType::kFloat32, {}});
  } else {
    const auto& floats = std::get<ArrayView>(table);
    read_floats(floats.data, floats.dtype, {row * floats.shape[1], floats.shape[1]}, out);
  }
}

}  // namespace packmul::detail::lm
