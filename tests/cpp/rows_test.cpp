// Choosing, joining and stacking rows changes no value.
#include "format/rows.h"

#include "declarations.h"
#include "tensor/concatenation.h"

namespace packmul::test {
namespace {

QuantizedTensor joined(const std::vector<QuantizedTensor>& pieces) {
  int64_t length = 0;
  for (const QuantizedTensor& piece : pieces) length += piece.shape()[0];
  detail::Concatenation whole(length);
  for (const QuantizedTensor& piece : pieces) whole.add(guarded(piece).packed());
  return whole.finish();
}

void check_rows(const std::vector<QuantizedTensor>& pieces) {
  std::vector<float> all;
  for (const QuantizedTensor& piece : pieces) {
    const std::vector<float> values = values_of(piece);
    all.insert(all.end(), values.begin(), values.end());
  }
  const QuantizedTensor whole = joined(pieces);
  ASSERT_TRUE(same_bits(values_of(whole), all));
  // Equal tensors are equal bytes, however they were made.
  const QuantizedTensor again = detail::pack(detail::unpack(whole.packed()));
  ASSERT_EQ(std::memcmp(again.packed().at(0), whole.packed().at(0), whole.nbytes()), 0);

  const QuantizedTensor& first = pieces.front();
  const std::vector<int64_t> rows{first.shape()[0] - 1, 0, first.shape()[0] / 2, 0};
  const auto taken = values_of(detail::pack(take_rows(detail::unpack(first.packed()), rows)));
  const size_t width = taken.size() / rows.size();
  for (size_t i = 0; i < rows.size(); ++i) {
    ASSERT_TRUE(same_bits(std::span(taken).subspan(i * width, width),
                          std::span(all).subspan(rows[i] * width, width)));
  }
}

using Rows = EachFormat;

TEST_P(Rows, KeepTheirValues) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 24; ++trial) {
    SCOPED_TRACE(trial);
    Shape shape(2 + trial % 3);
    for (int64_t& length : shape) length = static_cast<int64_t>(1 + random() % 9);
    shape.back() *= 8;
    const int axis = static_cast<int>(random() % shape.size());
    const QuantizeOptions options{
        .group_size = 16 << random() % 2,
        .axis = usable(axis > 0 ? std::optional(axis) : std::nullopt),
        .double_quant = format().double_quant && trial % 2 == 0,
        .tensor_scale = format().has_tensor_scale() ? std::optional(0.01F) : std::nullopt};
    const auto piece = [&](int64_t length) {
      shape[0] = length;
      return quantize(gaussian(shape, random()).view(), format().name, options);
    };
    check_rows({piece(16), piece(5), piece(0), piece(11), piece(32), piece(3)});
    check_rows({detail::with_leading_axis(piece(5)), detail::with_leading_axis(piece(5))});
    const QuantizedTensor q = piece(3);
    if (shape.size() == 2) {
      ASSERT_EQ(only_matrix(detail::with_leading_axis(q).packed().spec()), q.packed().spec());
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Rows, testing::ValuesIn(format_names()), EachFormat::name);

using DeclaredRows = EachDeclaration;

TEST_P(DeclaredRows, KeepTheirValues) {
  const auto piece = [](int64_t rows) { return detail::pack(GetParam().random({rows, 520})); };
  check_rows({piece(16), piece(7), piece(20)});
  check_rows({detail::with_leading_axis(piece(19)), detail::with_leading_axis(piece(19))});
}

INSTANTIATE_TEST_SUITE_P(, DeclaredRows, testing::ValuesIn(declarations()), EachDeclaration::name);

TEST(RowOperations, KeepOrdersOfColumns) {
  const auto piece = [](const Shape& shape, unsigned seed) {
    return detail::pack(ordered(shape, shape.rbegin()[1], seed));
  };
  check_rows({piece({32, 72}, 1), piece({32, 72}, 2), piece({32, 72}, 3)});
  check_rows({piece({2, 5, 72}, 1), piece({3, 5, 72}, 2)});
  EXPECT_THROW(joined({piece({5, 72}, 1), piece({5, 72}, 2)}), Error);
  const std::vector<int64_t> rows{0, 16};
  EXPECT_THROW(take_rows(ordered({32, 72}, 16), rows), Error);
}

TEST(RowOperations, PiecesJoinWhateverTheirTensorScalesAndOrders) {
  const auto piece = [](float scale, bool is_ordered) {
    const auto q = quantize(gaussian({16, 64}, 1).view(), "nvfp4", {.tensor_scale = scale});
    const QuantizedTensor made = detail::pack(as_piece(detail::unpack(q.packed()), is_ordered));
    EXPECT_TRUE(same_bits(values_of(made), values_of(q)));
    return made;
  };
  check_rows({piece(0.01F, false), piece(0.3F, false)});
  check_rows({piece(0.01F, true), piece(1, true)});
}

TEST(RowOperations, RefuseWhatWouldChangeAValue) {
  const auto made = [](std::string_view format, const QuantizeOptions& options = {}) {
    return quantize(gaussian({4, 64}, 1).view(), format, options);
  };
  const auto says = [](const std::vector<QuantizedTensor>& pieces, std::string_view words) {
    EXPECT_NE(error_of([&] { joined(pieces); }).find(words), std::string::npos) << words;
  };
  says({}, "no pieces");
  says({made("int4"), made("int5")}, "packed differently");
  says({made("int4"), made("int4", {.group_size = 32})}, "packed differently");
  says({made("int4", {.axis = 0})}, "share scales");
  says({made("nvfp4"), made("nvfp4", {.tensor_scale = 1})}, "one tensor scale");
  for (const int64_t row : {-1, 4}) {
    EXPECT_THROW(take_rows(detail::unpack(made("int4").packed()), {&row, 1}), Error);
  }
}

}  // namespace
}  // namespace packmul::test
