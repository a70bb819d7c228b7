// ggml's rules for its simple types, and the plain rule for integer zero points.
#include <algorithm>
#include <cmath>

#include "encode/method.h"

namespace packmul::detail {
namespace {

// Overflow gives 0, as for a group that is all zeros: such a scale is 0 in float16.
float inverse_of(float scale) {
  const float inverse = 1 / scale;
  return std::isfinite(inverse) ? inverse : 0;
}

}  // namespace

Scaling encode_ggml(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Format& format = encoding.format();
  const int top = (1 << format.bits) - 1;
  const auto fill = [&](auto level) {
    std::transform(group.values.begin(), group.values.end(), codes,
                   [=](float w) { return static_cast<uint8_t>(level(w)); });
  };
  if (format.has_offset()) {
    const float scale = (group.high - group.low) / format.largest;
    const float inverse = inverse_of(scale);
    const float low = inverse == 0 ? 0 : group.low;
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): ggml's bytes come from this very sum
    fill([=](float w) { return std::min(top, static_cast<int>((w - low) * inverse + 0.5F)); });
    return {scale, group.low};
  }
  if (format.bits == 8) {
    const float scale = group.amax / format.largest;
    const float inverse = inverse_of(scale);
    fill([=](float w) { return static_cast<int>(std::round(w * inverse)); });
    return {scale};
  }
  // The first value of the largest magnitude gets the lowest code, whichever its sign.
  const int middle = 1 << (format.bits - 1);
  const float peak = *std::find_if(group.values.begin(), group.values.end(),
                                   [&](float w) { return std::abs(w) == group.amax; });
  const float scale = (peak == 0 ? 0 : peak) / static_cast<float>(-middle);
  const float inverse = inverse_of(scale);
  const float shift = static_cast<float>(middle) + 0.5F;
  fill([=](float w) { return std::min(top, static_cast<int>(w * inverse + shift)) ^ middle; });
  return {scale};
}

Scaling encode_minmax(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const float top = encoding.format().largest;
  const float low = std::min(group.low, 0.0F);
  const float scale =
      round_to(encoding.spec.scale_dtype(), std::max(group.high, 0.0F) / top - low / top);
  const float inverse = inverse_of(scale);
  const float zero = std::min(std::rint(-low * inverse), top);
  std::transform(group.values.begin(), group.values.end(), codes, [=](float w) {
    return static_cast<uint8_t>(std::clamp(std::rint(w * inverse) + zero, 0.0F, top));
  });
  return {scale, -(zero * scale)};
}

}  // namespace packmul::detail
