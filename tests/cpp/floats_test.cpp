// The small float types and the tables, code by code.
#include <cmath>

#include "encode/elements.h"
#include "support.h"

namespace packmul::test {
namespace {

using detail::kInfinity;

// Every value must encode to its own code, and each midpoint to the even neighbour.
template <class Decode, class Encode>
void check_rounding(uint32_t last_finite, const Decode& decode, const Encode& encode) {
  for (uint32_t code = 0; code < last_finite; ++code) {
    const float middle = decode(code) / 2 + decode(code + 1) / 2;
    ASSERT_EQ(encode(decode(code)), code);
    ASSERT_EQ(encode(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, kInfinity)), code + 1);
  }
}

TEST(Floats, Float16) {
  for (int code = 0; code < 0x7C00; ++code) {
    const int exponent = code >> 10;
    const float expected = std::ldexp(static_cast<float>(code % 1024 + (exponent > 0 ? 1024 : 0)),
                                      std::max(exponent, 1) - 25);
    ASSERT_EQ(detail::from_f16(code), expected);
    ASSERT_TRUE(same_bits(detail::from_f16(code | 0x8000), -expected));
  }
  check_rounding(0x7BFF, detail::from_f16, detail::to_f16);
  EXPECT_EQ(detail::to_f16(65519.9F), 0x7BFF);
  EXPECT_EQ(detail::from_f16(detail::to_f16(-65520.0F)), -kInfinity);
  EXPECT_TRUE(std::isnan(detail::from_f16(detail::to_f16(detail::kNaN))));
}

TEST(Floats, BFloat16) {
  check_rounding(0x7F7F, detail::from_bf16, detail::to_bf16);
  EXPECT_TRUE(std::isnan(detail::from_bf16(detail::to_bf16(detail::from_bits(0x7F800001)))));
}

TEST(Floats, E8M0) {
  for (int code = 0; code < 255; ++code) {
    ASSERT_EQ(detail::from_e8m0(code), std::ldexp(1.0F, code - 127));
    ASSERT_EQ(detail::to_e8m0(detail::from_e8m0(code)), code);
  }
  EXPECT_TRUE(std::isnan(detail::from_e8m0(255)));
  EXPECT_EQ(detail::to_e8m0(detail::kNaN), 255);
}

TEST(Tables, Minifloats) {
  struct Limits {
    const char* name;
    float smallest;
    float largest;
  };
  for (const auto& [name, smallest, largest] :
       {Limits{"mxfp4", 0.5F, 6}, Limits{"mxfp6_e2m3", 0.125F, 7.5F},
        Limits{"mxfp6_e3m2", 0.0625F, 28}, Limits{"mxfp8_e4m3", 0x1p-9F, 448},
        Limits{"mxfp8_e5m2", 0x1p-16F, 57344}}) {
    const Format& format = find_format(name);
    EXPECT_EQ(format.table[1], smallest);
    EXPECT_EQ(format.largest, largest);
    const auto encode = [&](float v) {
      return detail::minifloat_of(format).encode(v, format.largest);
    };
    EXPECT_EQ(format.table[encode(-1e30F)], -largest);
    check_rounding(encode(largest), [&](uint32_t code) { return format.table[code]; }, encode);
  }
}

TEST(Tables, CodebookSearchFindsTheNearestEntry) {
  const detail::Codebook& book = detail::codebook_of(find_format("dynamic8"));
  for (int rank = 0; rank < 255; ++rank) {
    EXPECT_EQ(book.nearest(book.midpoints[rank]), rank);
    EXPECT_EQ(book.nearest(std::nextafter(book.midpoints[rank], 2.0F)), rank + 1);
  }
}

}  // namespace
}  // namespace packmul::test
