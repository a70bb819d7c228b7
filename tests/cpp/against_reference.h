// Checking one weight's operations against the scalar reference, in guarded buffers.
#pragma once

#include <algorithm>
#include <cmath>

#include "support.h"

namespace packmul::test {

namespace reference = detail::reference;

struct Weight {
  QuantizedTensor q;
  std::vector<reference::Weight> values;
};

inline std::vector<float> multiply(Product product, const Array& x, const QuantizedTensor& q,
                                   Precision precision) {
  const GuardedArray in(x);
  const GuardedArray out(DType::kFloat32,
                         {x.shape()[0], q.shape()[product == Product::kLinear ? 0 : 1]});
  if (product == Product::kLinear) {
    linear(in.view(), q, out.out, std::nullopt, precision);
  } else {
    matmul(in.view(), q, out.out, precision);
  }
  return to_floats(out.view());
}

inline Array activations(Product product, const QuantizedTensor& q, int64_t rows) {
  return gaussian({rows, q.shape()[product == Product::kLinear ? 1 : 0]}, rows,
                  kFloatTypes[rows % 3]);
}

inline std::vector<reference::Sum> expected(Product product, const Array& x, const Weight& weight) {
  const std::vector<float> inputs = to_floats(x.view());
  const int64_t n = weight.q.shape()[0];
  const int64_t k = weight.q.shape()[1];
  const bool is_linear = product == Product::kLinear;
  std::vector<reference::Sum> sums;
  for (int64_t row = 0; row < x.shape()[0]; ++row) {
    for (int64_t i = 0; i < (is_linear ? n : k); ++i) {
      sums.push_back(reference::dot(inputs.data() + row * x.shape()[1], weight.values,
                                    is_linear ? detail::Slice{i * k, k} : detail::Slice{i, n, k}));
    }
  }
  return sums;
}

inline void check_decoding(const Weight& weight) {
  const Shape& shape = weight.q.shape();
  for (const DType dtype : kFloatTypes) {
    std::vector<float> values;
    values.reserve(weight.values.size());
    for (const auto& w : weight.values) values.push_back(detail::round_to(dtype, w.value));
    const GuardedArray out(dtype, shape);
    dequantize(weight.q, out.out);
    ASSERT_TRUE(same_bits(to_floats(out.view()), values));

    if (shape[0] == 0) continue;
    const int64_t last = shape[0] - 1;
    const GuardedArray row(dtype, {shape[1]});
    embedding({&last, DType::kInt64, {}}, weight.q, row.out);
    ASSERT_TRUE(same_bits(to_floats(row.view()), std::span(values).last(shape[1])));
  }
}

inline void check_exact(const Weight& weight) {
  for (const Product product : {Product::kLinear, Product::kMatmul}) {
    for (const int64_t rows : {0, 1, 8}) {
      const Array x = activations(product, weight.q, rows);
      const std::vector<float> actual = multiply(product, x, weight.q, Precision::kExact);
      const std::vector<reference::Sum> sums = expected(product, x, weight);
      for (size_t i = 0; i < sums.size(); ++i) {
        ASSERT_NEAR(actual[i], sums[i].value, 1e-5 * sums[i].size) << rows << " rows, at " << i;
      }
    }
  }
}

// The most that `fast` may change a weight by, in a product that sums along its groups or across.
inline double weight_rounding(const Weight& weight, bool along) {
  const Format& format = weight.q.format();
  double largest = 0;
  for (const auto& w : weight.values) largest = std::max<double>(largest, std::abs(w.value));
  if (!along) return largest / 124 / 2;
  if (format.element == Element::kMinifloat && format.exponent_bits > 2) return largest / 64 * 0.75;
  const std::vector<float> scales = to_floats(weight.q.scales().view());
  const bool rounded_table = format.element == Element::kListed && !scales.empty();
  return rounded_table ? *std::max_element(scales.begin(), scales.end()) / 127 / 2 : 0;
}

// With activations that int8 holds exactly, the only rounding left is the weights'. So each element
// can be checked tightly, which a norm over the whole result would not do.
inline void check_fast(const Weight& weight) {
  for (const Product product : {Product::kLinear, Product::kMatmul}) {
    const bool along = (weight.q.axis() == 0) == (product == Product::kMatmul);
    const double rounding = weight_rounding(weight, along);
    const bool paired = rounding > 0 || weight.q.format().element == Element::kListed;
    for (const int64_t rows : {1, 15}) {
      const Shape shape = activations(product, weight.q, rows).shape();
      std::vector<float> values(element_count(shape));
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        const int64_t input = i % shape[1];
        values[i] = input % 16 == 0 ? 127 : static_cast<float>(i * 7919 % 255 - 127);
        if (paired && input % 2 == 1) values[i] = std::copysign(values[i], -values[i - 1]);
      }
      const Array x = from_floats(values, shape);
      const std::vector<float> actual = multiply(product, x, weight.q, Precision::kFast);
      const std::vector<reference::Sum> sums = expected(product, x, weight);
      // Adding up as independent errors do.
      const double slack = 3 * 127 * rounding * std::sqrt(shape[1]);
      for (size_t i = 0; i < sums.size(); ++i) {
        ASSERT_NEAR(actual[i], sums[i].value, 1e-5 * sums[i].size + slack) << "at " << i;
      }
    }
  }
}

}  // namespace packmul::test
