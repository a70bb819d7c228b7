// Ways to declare scales that the kernels read, beyond those of the formats' own.
#pragma once

#include <string>
#include <vector>

#include "format/random.h"
#include "support.h"

namespace packmul::test {

struct Declaration {
  std::string name;
  std::string format;
  int64_t group_size;
  Scales scales;

  detail::Parts random(const Shape& shape, std::optional<int> axis = -1) const {
    detail::Spec spec =
        detail::make_spec("test", find_format(format), shape, DType::kFloat32, group_size, axis);
    spec.scales = scales;
    detail::validate("test", spec);
    std::minstd_rand numbers(element_count(shape));
    return detail::random_parts(spec, numbers);
  }
};

inline std::vector<Declaration> declarations() {
  using enum ScaleType;
  return {
      {"half", "int4", 32, {.type = kFloat16}},
      {"half_table", "nf4", 32, {.type = kBFloat16}},
      {"zero_point",
       "affine4",
       128,
       {.type = kFloat16, .offset = Offset::kZeroPoint, .offset_bits = 4}},
      {"odd_zero_point", "affine3", 16, {.offset = Offset::kZeroPoint, .offset_bits = 3}},
      {"byte_zero_point",
       "affine8",
       64,
       {.type = kBFloat16, .offset = Offset::kZeroPoint, .offset_bits = 8}},
      {"coded_6_bits", "affine4", 32, {kUnsigned, 6, 8, kFloat16, Offset::kCoded, 6}},
      {"coded_4_bits", "affine2", 16, {kUnsigned, 4, 16, kFloat32, Offset::kCoded, 4}},
      {"signed_6_bits", "int3", 16, {kSigned, 6, 16, kFloat16}},
      {"signed_bytes", "int6", 16, {kSigned, 8, 16, kBFloat16}},
      {"row_scales", "nvfp4", 16, {.type = kE4M3, .super_group = kEachRow}},
      {"nested", "nf4", 64, {.type = kDynamic8, .super_group = 256}},
      {"nested_in_fives", "fp4", 64, {.type = kDynamic8, .super_group = 5}},
  };
}

/// GPTQ's usual form, with an order of columns for each `section_rows` rows.
inline detail::Parts ordered(const Shape& shape, int64_t section_rows, unsigned seed = 1) {
  detail::Spec spec =
      detail::make_spec("test", find_format("affine4"), shape, DType::kFloat16, 32, -1);
  detail::set_zero_points("test", spec);
  spec.section_rows = section_rows;
  detail::validate("test", spec);
  std::minstd_rand numbers(seed);
  return detail::random_parts(spec, numbers);
}

class EachDeclaration : public testing::TestWithParam<Declaration> {
 public:
  static std::string name(const testing::TestParamInfo<Declaration>& info) {
    return info.param.name;
  }
};

inline std::ostream& operator<<(std::ostream& out, const Declaration& declaration) {
  return out << declaration.name;
}

}  // namespace packmul::test
