// `gmm` and `tgmm` against sums in double precision, in guarded buffers.
#include <cmath>

#include "declarations.h"

namespace packmul::test {
namespace {

// The first and last groups are not local, one is empty, and rows are left over.
constexpr std::array<int64_t, 6> kSizes{2, 1, 0, 40, 5, 3};
constexpr int64_t kOffset = 1;
constexpr int64_t kMatrices = 4;
constexpr int64_t kRows = 53;
constexpr int64_t kDepth = 200;
constexpr int64_t kOutputs = 37;

ArrayView sizes() { return {kSizes.data(), DType::kInt64, {std::ssize(kSizes)}}; }

// Outside [0, kMatrices) for a row that is not local.
int64_t matrix_of(int64_t row) {
  int64_t group = 0;
  while (group < std::ssize(kSizes) && row >= kSizes.at(group)) row -= kSizes.at(group++);
  return group - kOffset;
}

bool is_local(int64_t matrix) { return matrix >= 0 && matrix < kMatrices; }

Shape rhs_shape(bool transposed) {
  return transposed ? Shape{kMatrices, kOutputs, kDepth} : Shape{kMatrices, kDepth, kOutputs};
}

// `lhs_values` and `rhs_values` are what the operands stand for. The error may be `tolerance` of a
// sum's size.
template <class Rhs>
void check_gmm(const Array& lhs, const Rhs& rhs, const std::vector<float>& lhs_values,
               const std::vector<float>& rhs_values, GmmOptions options, double tolerance = 1e-5) {
  const Array existing = gaussian({kRows, kOutputs}, 9);
  options.group_offset = kOffset;
  options.existing_out = existing.view();
  for_each_isa([&] {
    const GuardedArray out(DType::kFloat32, {kRows, kOutputs});
    gmm(GuardedArray(lhs).view(), rhs, sizes(), out.out, options);
    const std::vector<float> actual = to_floats(out.view());
    for (int64_t i = 0; i < kRows * kOutputs; ++i) {
      const int64_t row = i / kOutputs;
      const int64_t output = i % kOutputs;
      const int64_t matrix = matrix_of(row);
      detail::reference::Sum sum{is_local(matrix) ? 0 : existing.data<float>()[i]};
      for (int64_t k = 0; is_local(matrix) && k < kDepth; ++k) {
        const int64_t at = options.transpose_rhs ? output * kDepth + k : k * kOutputs + output;
        const double term =
            double{lhs_values[row * kDepth + k]} * rhs_values[matrix * kDepth * kOutputs + at];
        sum = {sum.value + term, sum.size + std::abs(term)};
      }
      ASSERT_NEAR(actual[i], sum.value, tolerance * sum.size) << "row " << row;
    }
  });
}

TEST(Grouped, FloatMatrices) {
  for (const DType dtype : kFloatTypes) {
    for (const bool transposed : {false, true}) {
      const Array lhs = gaussian({kRows, kDepth}, 1, dtype);
      const GuardedArray rhs(gaussian(rhs_shape(transposed), 2, dtype));
      check_gmm(lhs, rhs.view(), to_floats(lhs.view()), to_floats(rhs.view()),
                {.transpose_rhs = transposed});
    }
  }
}

TEST(Grouped, RoundedOperands) {
  const Array lhs = gaussian({kRows, kDepth}, 1);
  const auto rounded = [](const Array& array, const std::string& format, int axis) {
    if (format.empty()) return to_floats(array.view());
    const char* method = format.starts_with("int") ? "aqt" : "absmax";
    return values_of(quantize(array.view(), format, {kWholeRow, axis, method}));
  };
  for (const auto& [left, right] :
       std::vector<std::pair<std::string, std::string>>{{"int8", "int8"},
                                                        {"int8", "int4"},
                                                        {"", "int8"},
                                                        {"int8", ""},
                                                        {"fp8_e4m3", "fp8_e5m2"}}) {
    for (const bool transposed : {false, true}) {
      SCOPED_TRACE(testing::Message() << left << " by " << right);
      const Array rhs = gaussian(rhs_shape(transposed), 2);
      check_gmm(lhs, GuardedArray(rhs).view(), rounded(lhs, left, 1),
                rounded(rhs, right, transposed ? 2 : 1),
                {.transpose_rhs = transposed, .lhs_format = left, .rhs_format = right});
    }
  }
}

TEST(Grouped, TransposedProduct) {
  for (const bool transposed : {false, true}) {
    const GuardedArray lhs(gaussian(transposed ? Shape{kRows, kDepth} : Shape{kDepth, kRows}, 1));
    const GuardedArray rhs(gaussian({kRows, kOutputs}, 2, DType::kBFloat16));
    const Array existing = gaussian({kMatrices, kDepth, kOutputs}, 3);
    const std::vector<float> left = to_floats(lhs.view());
    const std::vector<float> right = to_floats(rhs.view());
    std::vector<double> sums(existing.data<float>(), existing.data<float>() + existing.size());
    for (int64_t row = 0; row < kRows; ++row) {
      for (int64_t i = 0; is_local(matrix_of(row)) && i < kDepth * kOutputs; ++i) {
        const int64_t k = i / kOutputs;
        sums[matrix_of(row) * kDepth * kOutputs + i] +=
            double{left[transposed ? row * kDepth + k : k * kRows + row]} *
            right[row * kOutputs + i % kOutputs];
      }
    }
    for_each_isa([&] {
      const GuardedArray out(DType::kFloat32, existing.shape());
      tgmm(lhs.view(), rhs.view(), sizes(), out.out, {transposed, kOffset, existing.view()});
      const std::vector<float> actual = to_floats(out.view());
      for (size_t i = 0; i < sums.size(); ++i) ASSERT_NEAR(actual[i], sums[i], 5e-5) << i;
    });
  }
}

using PackedGroups = EachFormat;

TEST_P(PackedGroups, AlongEveryAxis) {
  const Array lhs = gaussian({kRows, kDepth}, 1);
  for (const std::optional<int> axis : {std::optional(0), {1}, {2}, {}}) {
    for (const bool transposed : {false, true}) {
      const QuantizedTensor rhs =
          guarded(quantize(gaussian(rhs_shape(transposed), 2).view(), format().name,
                           {.group_size = 32,
                            .axis = usable(axis),
                            .double_quant = format().double_quant && transposed}));
      const std::vector<float> values = values_of(rhs);
      check_gmm(lhs, rhs, to_floats(lhs.view()), values, {.transpose_rhs = transposed});
      check_gmm(lhs, rhs, to_floats(lhs.view()), values,
                {.transpose_rhs = transposed, .precision = Precision::kFast}, 0.006);
    }
  }
}

TEST(Grouped, EachExpertMayHaveAnOrderOfColumns) {
  const Array lhs = gaussian({kRows, kDepth}, 1);
  for (const bool transposed : {false, true}) {
    const Shape shape = rhs_shape(transposed);
    const QuantizedTensor rhs = guarded(detail::pack(ordered(shape, shape[1])));
    const std::vector<float> values = values_of(rhs);
    check_gmm(lhs, rhs, to_floats(lhs.view()), values, {.transpose_rhs = transposed});
    check_gmm(lhs, rhs, to_floats(lhs.view()), values,
              {.transpose_rhs = transposed, .precision = Precision::kFast}, 0.006);
  }
}

INSTANTIATE_TEST_SUITE_P(, PackedGroups, testing::ValuesIn(format_names()), EachFormat::name);

}  // namespace
}  // namespace packmul::test
