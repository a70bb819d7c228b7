// The methods that look for better codes than the nearest: `search`, and calibration.
#include <algorithm>
#include <numeric>

#include "encode/calibrated.h"
#include "support.h"

namespace packmul::test {
namespace {

// A short last group, and more columns than calibration takes at a time.
constexpr int64_t kOutputs = 19;
constexpr int64_t kInputs = 300;

// That of the outputs, for inputs whose second moments are F' F, where each column of F is 1 on the
// diagonal and `next` just below.
double output_error(const Array& w, const QuantizedTensor& q, float next) {
  const std::vector<float> values = values_of(q);
  const auto error = [&](int64_t i) { return double{values[i]} - w.data<float>()[i]; };
  double sum = 0;
  for (int64_t i = 0; i < w.size(); ++i) {
    sum += std::pow(error(i) + (i % kInputs > 0 ? next * error(i - 1) : 0), 2);
  }
  return sum;
}

// With the first column rounded last, each element should get the nearest value to itself plus
// `next` times the error before it.
int64_t codes_not_nearest(const Array& w, const QuantizedTensor& q, float next) {
  const detail::Parts parts = detail::unpack(q.packed());
  const detail::Grouping grouping(parts.spec);
  const detail::Scalings scalings(parts);
  const Format& format = *parts.spec.format;
  const std::vector<float> values = values_of(q);
  const float* floats = w.data<float>();
  int64_t count = 0;
  for (int64_t i = 0; i < w.size(); ++i) {
    const int64_t before = i % kInputs > 0 ? i - 1 : i + kInputs - 1;
    const float wanted =
        floats[i] + (i % kInputs != 1 ? next * (floats[before] - values[before]) : 0);
    const auto is_nearer = [&](float entry) {
      const float other = decode(entry, scalings[grouping.group_of(i)], format.has_offset());
      return std::abs(wanted - other) + 1e-6F < std::abs(wanted - values[i]);
    };
    count += std::any_of(parts.table.begin(), parts.table.begin() + (1 << format.bits), is_nearer);
  }
  return count;
}

class Rounding : public EachFormat {
 protected:
  static QuantizeOptions options(std::string method, bool double_quant = false) {
    return {.group_size = 32, .method = std::move(method), .double_quant = double_quant};
  }

  static QuantizedTensor calibrated(const Array& w, const detail::StatisticsSource& statistics) {
    const GuardedArray guarded_w(w);
    const auto encoding = detail::make_encoding("test", w.view(), format().name, options("search"));
    return detail::pack(detail::encode_calibrated(encoding, guarded_w.view(), false, statistics));
  }
};

TEST_P(Rounding, SearchLosesNoMoreThanTheDefaultOnAnyNumberOfThreads) {
  const Array w = gaussian({kOutputs, kInputs}, 1);
  const GuardedArray guarded_w(w);
  for (const bool double_quant : {false, true}) {
    if (double_quant && !format().double_quant) continue;
    const auto made = [&](const char* method, int threads) {
      set_num_threads(threads);
      const QuantizedTensor q =
          quantize(guarded_w.view(), format().name, options(method, double_quant));
      set_num_threads(0);
      return q;
    };
    const QuantizedTensor found = made("search", 1);
    EXPECT_LT(output_error(w, found, 0), output_error(w, made("", 1), 0) * (1 + 1e-3));
    EXPECT_TRUE(same_bits(values_of(found), values_of(made("search", 3))));
  }
}

TEST_P(Rounding, CalibrationKeepsOutputsCloserThanSearch) {
  constexpr float kNext = 0.9F;
  const Array w = gaussian({kOutputs, kInputs}, 1);
  std::vector<int64_t> order(kInputs);
  std::iota(order.begin(), order.end(), 0);
  std::vector<float> feedback(kInputs * kInputs);
  for (int64_t i = 1; i < kInputs; ++i) feedback[i * kInputs + i - 1] = kNext;
  const GuardedArray factor(from_floats(feedback, {kInputs, kInputs}));
  const GuardedArray importance(from_floats(std::vector<float>(kInputs, 1), {kInputs}));
  const ArrayView in_order{order.data(), DType::kInt64, {kInputs}};
  detail::Statistics statistics{{in_order, factor.view(), importance.view()}, {}, {}};

  const QuantizedTensor searched = quantize(w.view(), format().name, options("search"));
  const QuantizedTensor q = calibrated(w, [&](int64_t) { return statistics; });
  EXPECT_LT(output_error(w, q, kNext), output_error(w, searched, kNext));
  EXPECT_TRUE(same_bits(values_of(calibrated(w, [](int64_t) { return std::nullopt; })),
                        values_of(searched)));

  // This order parts a group, so scales are fixed before any code is.
  std::rotate(order.begin(), order.begin() + 1, order.end());
  const QuantizedTensor parted = calibrated(w, [&](int64_t) { return statistics; });
  EXPECT_EQ(codes_not_nearest(w, parted, kNext), 0);

  order[1] = 0;
  EXPECT_THROW(calibrated(w, [&](int64_t) { return statistics; }), Error);
}

// Its rows take on shares of zero, in blocks whose last stage and last tile are short.
TEST_P(Rounding, StagesOfRowsCoverEachRowOnce) {
  constexpr int64_t kRows = 170;
  constexpr int64_t kBlock = 100;
  constexpr int64_t kWidth = 40;
  const Array w = gaussian({kRows, kWidth}, 1);
  std::vector<int64_t> order(kRows);
  std::iota(order.begin(), order.end(), 0);
  const std::vector<int64_t> backward(order.rbegin(), order.rend());
  const auto filled = [](int64_t rows, int64_t columns, float value) {
    return from_floats(std::vector<float>(rows * columns, value), {rows, columns});
  };
  const GuardedArray feedback(filled(kWidth, kWidth, 0.1F));
  const GuardedArray shares(filled(kRows, kBlock, 0));
  const GuardedArray importance(from_floats(std::vector<float>(kWidth, 1), {kWidth}));
  const ArrayView columns{order.data(), DType::kInt64, {kWidth}};
  const ArrayView rows{backward.data(), DType::kInt64, {kRows}};
  detail::Statistics statistics;
  statistics.inputs = {columns, feedback.view(), importance.view()};
  const QuantizedTensor alone = calibrated(w, [&](int64_t) { return statistics; });
  statistics.outputs = {rows, shares.view()};
  statistics.target = w.view();
  EXPECT_TRUE(
      same_bits(values_of(calibrated(w, [&](int64_t) { return statistics; })), values_of(alone)));
}

INSTANTIATE_TEST_SUITE_P(, Rounding, testing::ValuesIn(format_names()), EachFormat::name);

}  // namespace
}  // namespace packmul::test
