// Methods for the integer and FP8 formats, whose scale is any float.
#include "encode/elements.h"

namespace packmul::detail {

Scaling encode_absmax(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const float scale = group.amax / encoding.format().largest;
  const float divisor = scale > 0 ? scale : 1;
  round_to_elements(encoding.format(), group, [=](float w) { return w / divisor; }, codes);
  return {scale};
}

// MaxText's rule of December 2024: amax lands half a step beyond the last code.
Scaling encode_aqt(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Format& format = encoding.format();
  const float per_step = 1 / (format.largest + 0.5F);
  // Its back ends flush subnormals, so a group too small for a normal scale counts as zero.
  const float wanted = group.amax * per_step;
  const float scale = wanted >= std::numeric_limits<float>::min() ? wanted : per_step;
  const float inverse = 1 / scale;
  round_to_integers(
      format, symmetric_range(format), group, [=](float w) { return w * inverse; }, codes);
  return {scale};
}

}  // namespace packmul::detail
