// Every kernel of every instruction set against the scalar reference, in guarded buffers.
#include <cmath>

#include "against_reference.h"
#include "base/check.h"

namespace packmul::test {
namespace {

struct Case {
  int64_t outputs;
  int64_t inputs;
  std::optional<int64_t> group_size = std::nullopt;
  std::optional<int> axis = 1;
};

// Whole and narrow panels; rows that end inside a quad, a block and a chunk; every span; groups
// that are ragged, that straddle rows, and that run along the other axis.
std::vector<Case> cases() {
  std::vector<Case> all{{1, 1},
                        {4, 7},
                        {33, 576, 128},
                        {7, 4304},
                        {16, 64},
                        {50, 1120, 16},
                        {17, 200, 48},
                        {18, 300, 7},
                        {3, 40, 1},
                        {20, 1100, 100},
                        {19, 1061, -1},
                        {35, 576, 128, {}},
                        {33, 1077, 64, {}},
                        {40, 7, 64, {}},
                        {21, 90, 5, {}},
                        {300, 37, 32, 0},
                        {290, 310},
                        {0, 64},
                        {5, 0}};
  for (int64_t size = 32; size <= 4096; size *= 2) {
    all.push_back({3, 4304, size, size % 3 == 1 ? std::optional(1) : std::nullopt});
  }
  return all;
}

class Conformance : public EachFormat {
 protected:
  template <class Body>
  static void for_each_weight(const Body& body) {
    unsigned seed = 0;
    for (const Case& c : cases()) {
      ++seed;
      const Array w = gaussian({c.outputs, c.inputs}, seed, kFloatTypes[seed % 3]);
      const bool nested = format().double_quant && seed % 2 == 0;
      const QuantizedTensor q = guarded(
          quantize(w.view(), format().name,
                   {.group_size = c.group_size, .axis = usable(c.axis), .double_quant = nested}));
      SCOPED_TRACE(detail::concat(q.shape(), " in groups of ", q.group_size(), ", case ", seed));
      const Weight weight{q, reference::dequantize(detail::unpack(q.packed()))};
      for_each_isa([&] { body(weight); });
    }
  }
};

double relative_error(const std::vector<float>& actual, const std::vector<reference::Sum>& sums) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < sums.size(); ++i) {
    error += std::pow(actual[i] - sums[i].value, 2);
    size += std::pow(sums[i].value, 2);
  }
  return std::sqrt(error / size);
}

void check_fast_bound(const Weight& weight, std::initializer_list<Product> products = {
                                                Product::kLinear, Product::kMatmul}) {
  for (const Product product : products) {
    const Array x = activations(product, weight.q, 16);
    const auto sums = expected(product, x, weight);
    for_each_isa([&] {
      EXPECT_LT(relative_error(multiply(product, x, weight.q, Precision::kFast), sums), 0.012)
          << (product == Product::kLinear ? "linear" : "matmul");
    });
  }
}

TEST_P(Conformance, TheDefaultMethodPicksTheNearestValue) {
  const Array w = gaussian({8, 512}, 1);
  const detail::Parts parts = detail::unpack(quantize(w.view(), format().name).packed());
  const auto values = reference::dequantize(parts);
  const detail::Scalings scalings(parts);
  for (int64_t i = 0; i < w.size(); ++i) {
    const auto [scale, offset] = scalings[detail::Grouping(parts.spec).group_of(i)];
    const float wanted = w.data<float>()[i];
    // ggml chooses its codes before it narrows the scale and offset to float16.
    const double slack = 1e-6 + (format().family == Family::kGgml ? 0x1p-9 * values[i].size : 0);
    for (int code = 0; code < 1 << format().bits; ++code) {
      // Signed integers leave their lowest code unused, so that they are symmetric.
      if (format().element == Element::kSigned && format().table[code] < -format().largest)
        continue;
      const float other = format().table[code] * scale + offset;
      ASSERT_FALSE(std::abs(other - wanted) < std::abs(values[i].value - wanted) - slack) << i;
    }
  }
}

TEST_P(Conformance, DequantizeAndEmbeddingAreBitExact) { for_each_weight(check_decoding); }

TEST_P(Conformance, ExactIsWithinItsBound) { for_each_weight(check_exact); }

TEST_P(Conformance, FastRoundsOnlyActivationsAndWeights) { for_each_weight(check_fast); }

TEST_P(Conformance, FastIsWithinItsBoundOnGaussianInput) {
  for (const Case& c : {Case{64, 1024}, Case{64, 1024, -1}, Case{64, 1001, 64, {}}}) {
    const QuantizedTensor q = quantize(gaussian({c.outputs, c.inputs}, 1).view(), format().name,
                                       {.group_size = c.group_size, .axis = usable(c.axis)});
    check_fast_bound({q, reference::dequantize(detail::unpack(q.packed()))});
  }
}

// Where a span's weights share one step, an outlier among them would take 1.5% or more.
TEST_P(Conformance, FastIsWithinItsBoundWhenWeightsHaveOutliers) {
  if (format().element == Element::kListed) return;  // whose rounding is fixed, entry by entry
  for (const float outlier : {12.0F, 40.0F, 300.0F}) {
    for (const float scale : {1.0F, 1e-25F}) {  // which affine formats and ggml's round to zero
      if (scale != 1 && (format().has_offset() || format().name.starts_with('q'))) continue;
      const Array w = gaussian({128, 320}, 3);
      for (int64_t i = 0; i < w.size(); ++i) {
        const bool stands_out = (i / 320 * 7 + i % 320) % 64 == 0;
        w.data<float>()[i] = scale * (stands_out ? outlier : w.data<float>()[i]);
      }
      const QuantizedTensor q = quantize(w.view(), format().name);
      SCOPED_TRACE(detail::concat(outlier, " times ", scale));
      check_fast_bound({q, reference::dequantize(detail::unpack(q.packed()))});
    }
  }
}

// Files need not use a minifloat's whole range, and may hold its NaN.
TEST_P(Conformance, FastTakesEveryCodeOfAMinifloat) {
  if (format().element != Element::kMinifloat) return;
  const int sign = 1 << (format().bits - 1);
  detail::Parts parts =
      detail::unpack(quantize(gaussian({48, 128}, 1).view(), format().name).packed());
  auto* codes = parts.codes.data<uint8_t>();
  for (int top = 1; top < sign; top += 1 + top / 8 % 2 * 2) {
    if (!std::isfinite(format().table[top])) continue;
    for (int i = 0; i < parts.codes.size(); ++i) {
      codes[i] = (i * 7919 / 3 % (top + 1)) | (i * 7919 / 7 % 2 * sign);
    }
    SCOPED_TRACE(detail::concat("codes up to ", top));
    const Weight weight{detail::pack(parts), reference::dequantize(parts)};
    check_fast_bound(weight, {Product::kLinear});
  }
  for (int code = 0; code < 2 * sign; ++code) {
    if (std::isfinite(format().table[code])) continue;
    codes[17 * 128 + 70] = code;
    for_each_isa([&] {
      for (const Product product : {Product::kLinear, Product::kMatmul}) {
        const QuantizedTensor q = detail::pack(parts);
        const auto actual = multiply(product, activations(product, q, 1), q, Precision::kFast);
        for (int i = 0; i < std::ssize(actual); ++i) {
          ASSERT_EQ(std::isfinite(actual[i]), i != (product == Product::kLinear ? 17 : 70)) << i;
        }
      }
    });
  }
}

// Without a second pass, a channel 300 times the rest leaves its neighbours about one bit each.
TEST_P(Conformance, FastKeepsTheNeighboursOfAnOutlier) {
  for (const Case& c : {Case{64, 1120}, Case{64, 1101, 64, {}}}) {
    const Array w = gaussian({c.outputs, c.inputs}, 1);
    const QuantizedTensor q = quantize(w.view(), format().name, {.axis = usable(c.axis)});
    const Weight weight{q, reference::dequantize(detail::unpack(q.packed()))};
    for (const int64_t rows : {3, 21}) {
      const Array outliers = from_floats(std::vector<float>(rows * c.inputs), {rows, c.inputs});
      const Array rest = gaussian({rows, c.inputs}, 2);
      const Array both(rest.view());
      for (int64_t row = 0; row < rows; ++row) {
        for (const int64_t input : {int64_t{5}, c.inputs - 1 - row / 2 * 40}) {
          both.data<float>()[row * c.inputs + input] = 300;
          outliers.data<float>()[row * c.inputs + input] = 300;
          rest.data<float>()[row * c.inputs + input] = 0;
        }
      }
      for_each_isa([&] {
        std::vector<float> actual = multiply(Product::kLinear, both, q, Precision::kFast);
        const std::vector<float> alone = multiply(Product::kLinear, outliers, q, Precision::kFast);
        for (size_t i = 0; i < actual.size(); ++i) actual[i] -= alone[i];
        EXPECT_LT(relative_error(actual, expected(Product::kLinear, rest, weight)), 0.012);
      });
    }
  }
}

// The extreme codes against the extreme activations is where 16-bit partial sums would overflow.
TEST_P(Conformance, FastDoesNotSaturate) {
  for (const uint8_t code :
       {0, (1 << (format().bits - 1)) - 1, 1 << (format().bits - 1), (1 << format().bits) - 1}) {
    if (!std::isfinite(format().table[code])) continue;
    detail::Parts parts =
        detail::unpack(quantize(gaussian({16, 128}, 1).view(), format().name).packed());
    std::memset(parts.codes.data(), code, parts.codes.size());
    const Weight weight{detail::pack(parts), reference::dequantize(parts)};
    for (const int64_t rows : {1, 20}) {
      const Array x = from_floats(std::vector<float>(rows * 128, rows == 1 ? 1 : -1), {rows, 128});
      const auto sums = expected(Product::kLinear, x, weight);
      for_each_isa([&] {
        const std::vector<float> actual = multiply(Product::kLinear, x, weight.q, Precision::kFast);
        for (size_t i = 0; i < sums.size(); ++i) {
          ASSERT_NEAR(actual[i], sums[i].value, 0.05 * sums[i].size + 1e-3) << "code " << int{code};
        }
      });
    }
  }
}

TEST_P(Conformance, KernelsDecodeEveryCodeAndScale) {
  detail::Parts parts =
      detail::unpack(quantize(gaussian({256, 1}, 1).view(), format().name).packed());
  const Array one = from_floats({1}, {1, 1});
  for (const bool vary_scales : {false, true}) {
    for (int i = 0; i < 256; ++i) {
      parts.codes.data<uint8_t>()[i] = vary_scales ? 1 : i % (1 << format().bits);
      if (vary_scales && format().has_nan_scale()) parts.scales.data<uint8_t>()[i] = i;
    }
    const auto values = reference::dequantize(parts);
    for_each_isa([&] {
      const auto actual = multiply(Product::kLinear, one, detail::pack(parts), Precision::kExact);
      for (int i = 0; i < 256; ++i) {
        if (std::isfinite(values[i].value)) {
          ASSERT_NEAR(actual[i], values[i].value, 0x1p-23 * values[i].size) << i;
        } else {
          ASSERT_TRUE(same_bits(actual[i], values[i].value)) << i;
        }
      }
    });
  }
}

TEST_P(Conformance, ARowDependsOnNeitherItsBatchNorTheThreads) {
  for (const Case& c : {Case{40, 1100}, Case{40, 1077, 64, {}}, Case{20, 1077, 32, 0}}) {
    const QuantizedTensor q = quantize(gaussian({c.outputs, c.inputs}, 1).view(), format().name,
                                       {.axis = usable(c.axis)});
    const Array x = gaussian({200, c.inputs}, 2);
    x.data<float>()[c.inputs + 3] = 1e6F;
    x.data<float>()[2 * c.inputs + 1070] = detail::kNaN;
    x.data<float>()[3 * c.inputs] = detail::kInfinity;
    for_each_isa([&] {
      for (const Precision precision : {Precision::kExact, Precision::kFast}) {
        set_num_threads(1);
        const std::vector<float> all = multiply(Product::kLinear, x, q, precision);
        for (int64_t i = 0; i < std::ssize(all); ++i) {
          ASSERT_EQ(std::isfinite(all[i]), i / c.outputs != 2 && i / c.outputs != 3) << i;
        }
        set_num_threads(5);
        for (const int64_t rows : {1, 2, 3, 4, 5, 7, 12, 13, 17, 128}) {
          const Array some(ArrayView{x.data(), DType::kFloat32, {rows, c.inputs}});
          ASSERT_TRUE(same_bits(multiply(Product::kLinear, some, q, precision),
                                std::span(all).first(rows * c.outputs)))
              << rows << " rows";
        }
        set_num_threads(0);
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(format_names()), EachFormat::name);

}  // namespace
}  // namespace packmul::test
