// Methods for the affine formats.
#include <cmath>

#include "encode/elements.h"

namespace packmul::detail {
namespace {

Scaling round_onto(Scaling grid, const Format& format, const Group& group, uint8_t* codes) {
  round_to_integers(
      format, full_range(format), group, [=](float w) { return (w - grid.offset) / grid.scale; },
      codes);
  return grid;
}

float step(const Format& format, const Group& group) {
  return (group.high - group.low) / format.largest;
}

}  // namespace

// The end that is larger in magnitude becomes code 0, and the step is adjusted to put 0.0 on the
// grid. This is MLX's CPU rule; its GPU encoders break ties differently.
Scaling encode_affine_mlx(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const float size = std::max(step(encoding.format(), group), 1e-7F);
  // Of two entries, none can be spared for 0.0, unless the whole range is too much for a scale.
  if (encoding.format().bits == 1 && !std::isinf(encoding.narrow(size))) {
    return round_onto({size, group.low}, encoding.format(), group, codes);
  }
  const bool from_low = std::abs(group.low) > std::abs(group.high);
  const float edge = from_low ? group.low : group.high;
  const float scale = from_low ? size : -size;
  const float steps = std::rint(edge / scale);
  // The count of steps overflows for a constant group above 1e31, which is then its offset alone.
  const Scaling grid = steps == 0          ? Scaling{scale, 0}
                       : std::isinf(steps) ? Scaling{scale, edge}
                                           : Scaling{edge / steps, edge};
  return round_onto(grid, encoding.format(), group, codes);
}

Scaling encode_affine_metal(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Scaling grid{std::max(step(encoding.format(), group), 1e-8F), group.low};
  return round_onto(grid, encoding.format(), group, codes);
}

Scaling encode_affine_torchao(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Format& format = encoding.format();
  const auto narrow = [&](float value) { return encoding.narrow(value); };
  const float scale = narrow(narrow(group.high - group.low) / format.largest);
  const float zero = 0 - std::rint(narrow(group.low / scale));
  const float inverse = narrow(1 / scale);
  const float offset = narrow(-zero * scale);
  if (!std::isfinite(scale) || !std::isfinite(inverse) || !std::isfinite(offset)) {
    // torchao writes NaN, or collapses the codes, for constant, tiny and huge groups.
    // A plain grid from the minimum decodes correctly in its kernels.
    return round_onto({step(format, group), group.low}, format, group, codes);
  }
  round_to_integers(
      format, full_range(format), group,
      [=](float w) { return narrow(narrow(w * inverse) + zero); }, codes);
  return {scale, offset};
}

}  // namespace packmul::detail
