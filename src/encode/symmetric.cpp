// Methods for the integer and FP8 formats, whose scale is any float.
#include "encode/elements.h"

namespace packmul::detail {

Scaling encode_absmax(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const float scale = group.amax / encoding.format().largest;
  const float divisor = scale > 0 ? scale : 1;
  round_to_elements(encoding.format(), group, [=](float w) { return w / divisor; }, codes);
  return {scale};
}

Scaling encode_aqt(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Format& format = encoding.format();
  const float scale = aqt_scale(format, group.amax);
  const float inverse = 1 / scale;
  round_to_integers(
      format, symmetric_range(format), group, [=](float w) { return w * inverse; }, codes);
  return {scale};
}

}  // namespace packmul::detail
