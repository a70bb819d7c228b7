// Every way to declare scales is held losslessly, at its size, and read right by every kernel.
#include "against_reference.h"
#include "base/check.h"
#include "declarations.h"

namespace packmul::test {
namespace {

using DeclaredScales = EachDeclaration;

TEST_P(DeclaredScales, KernelsAgreeWithTheReference) {
  // Whole and narrow panels, short last groups and super-groups, several chunks, the other axis.
  for (const auto& [shape, axis] : std::vector<std::pair<Shape, int>>{
           {{16, 256}, 1}, {{35, 1100}, 1}, {{18, 8960}, 1}, {{1, 5}, 1}, {{600, 19}, 0}}) {
    SCOPED_TRACE(detail::concat(shape));
    const detail::Parts parts = GetParam().random(shape, axis);
    const Weight weight{guarded(detail::pack(parts)), reference::dequantize(parts)};
    const detail::Parts back = detail::unpack(weight.q.packed());
    for (const detail::Field field : detail::kFields)
      ASSERT_TRUE(same_bytes(back[field], parts[field]));
    for_each_isa([&] {
      check_decoding(weight);
      check_exact(weight);
      check_fast(weight);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, DeclaredScales, testing::ValuesIn(declarations()),
                         EachDeclaration::name);

TEST(Scales, MayGoWithAnOrderOfColumns) {
  for (const auto& [lengths, section_rows] :
       std::vector<std::pair<Shape, int>>{{{35, 1100}, 35}, {{96, 2100}, 48}, {{1, 5}, 1}}) {
    const Shape& shape = lengths;  // older clangs can't capture a structured binding
    SCOPED_TRACE(detail::concat(shape));
    const detail::Parts parts = ordered(shape, section_rows);
    const Weight weight{guarded(detail::pack(parts)), reference::dequantize(parts)};
    for_each_isa([&] {
      check_decoding(weight);
      check_exact(weight);
      // Signs are exact in int8, whichever of them share a span.
      std::vector<float> signs = to_floats(activations(Product::kLinear, weight.q, 30).view());
      for (float& each : signs) each = std::copysign(127.0F, each);
      const Array x = from_floats(signs, {30, shape[1]});
      const auto fast = multiply(Product::kLinear, x, weight.q, Precision::kFast);
      const auto sums = expected(Product::kLinear, x, weight);
      for (size_t i = 0; i < sums.size(); ++i)
        ASSERT_NEAR(fast[i], sums[i].value, 1e-5 * sums[i].size);
      const Array first(ArrayView{x.data(), x.dtype(), {1, shape[1]}});
      ASSERT_TRUE(same_bits(multiply(Product::kLinear, first, weight.q, Precision::kFast),
                            std::span(fast).first(shape[0])));
    });
  }
}

const Declaration& named(std::string_view name) {
  static const std::vector<Declaration> all = declarations();
  return *std::find_if(all.begin(), all.end(), [&](const auto& each) { return each.name == name; });
}

// The bytes in 256 values of ggml's Q4_0, Q4_K, Q3_K and Q6_K, and of 4-bit GPTQ.
TEST(Scales, TakeNoMoreRoomThanInOtherTools) {
  for (const auto& [name, bytes] : std::vector<std::pair<std::string, int>>{{"half", 144},
                                                                            {"coded_6_bits", 144},
                                                                            {"signed_6_bits", 110},
                                                                            {"signed_bytes", 210},
                                                                            {"zero_point", 133}}) {
    const QuantizedTensor q = detail::pack(named(name).random({32, 4096}));
    EXPECT_EQ(q.nbytes(), 32 * 16 * bytes + detail::kLineBytes) << name;
  }
}

TEST(Scales, MeanWhatTheirDeclarationSays) {
  const auto decode = [](std::string_view name, detail::StoredScaling stored) {
    const auto [scale, offset] = detail::ScaleDecoder{named(name).scales, {}, nullptr}(stored);
    return std::pair(scale, offset);
  };
  const uint32_t half = detail::to_f16(0.5F);
  EXPECT_EQ(decode("zero_point", {half, 9}), std::pair(0.5F, -4.5F));
  EXPECT_EQ(decode("coded_6_bits", {63, 3, half, detail::to_f16(2)}), std::pair(31.5F, -6.0F));
  EXPECT_EQ(decode("signed_6_bits", {63, 0, half}), std::pair(-0.5F, 0.0F));
}

TEST(Scales, ThePlanSaysWhenTheyAreDecodedOneAtATime) {
  const auto note = [](std::string_view name) {
    return plan(detail::pack(named(name).random({16, 256})), 1).note;
  };
  EXPECT_EQ(note("nested"), "");
  EXPECT_EQ(note("coded_6_bits"), "");
  EXPECT_NE(note("nested_in_fives"), "");
}

}  // namespace
}  // namespace packmul::test
