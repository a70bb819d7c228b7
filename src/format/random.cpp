#include "format/random.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace packmul::detail {
namespace {

// Floats are up to `size`, and codes are any.
void fill(const Parts& parts, Field field, float size, std::minstd_rand& random) {
  const std::optional<ScaleType> type = type_of(parts.spec.scales, field);
  if (!type) return;
  const Array& numbers = parts[field];
  const int bits = stored_bits(parts.spec.scales, field);
  for (int64_t i = 0, count = numbers.size(); i < count; ++i) {
    if (*type >= ScaleType::kDynamic8) {
      numbers.data<uint8_t>()[i] = static_cast<uint8_t>(random() % (1U << bits));
    } else {
      store_scale(*type, numbers.data(), i, size * static_cast<float>(16 + random() % 113) / 128);
    }
  }
}

}  // namespace

Parts random_parts(const Spec& spec, std::minstd_rand& random) {
  const Format& format = *spec.format;
  const Scales& scales = spec.scales;
  Parts parts(spec);
  std::generate_n(parts.codes.data<uint8_t>(), parts.codes.size(), [&] {
    const auto code = static_cast<uint8_t>(random() % (1U << format.bits));
    return std::isfinite(format.table[code]) ? code : uint8_t{1};
  });
  const float step = 1 / format.largest;
  if (spec.has_tensor_scale()) parts.constants = {.tensor_scale = 0.75F, .tensor_range = 1};
  if (spec.is_nested()) parts.constants.nested_offset = step;
  fill(parts, Field::kScales, step, random);
  fill(parts, Field::kOffsets, -0.5F, random);
  const bool by_row = scales.super_group == kEachRow;
  fill(parts, Field::kSuperScales, by_row ? 1 : step * power_of_two(-scales.bits), random);
  fill(parts, Field::kSuperOffsets, power_of_two(-scales.offset_bits), random);
  for (int64_t first = 0; first < parts.places.size(); first += spec.shape.back()) {
    const std::span places(parts.places.data<int32_t>() + first, spec.shape.back());
    std::iota(places.begin(), places.end(), 0);
    std::shuffle(places.begin(), places.end(), random);
  }
  return parts;
}

}  // namespace packmul::detail
