#include "encode/coded_scales.h"

#include <vector>

#include "encode/encode.h"
#include "encode/groups.h"

namespace packmul::detail {
namespace {

// The step under which `peak` is `count` steps. Rounding it up keeps the peak within reach.
void store_step(const Spec& spec, const Array& steps, int64_t index, float peak, float count) {
  const float wanted = peak / count;
  float step = round_to(steps.dtype(), wanted);
  if (std::abs(step) < std::abs(wanted) * 0.99F) step += std::copysign(power_of_two(-24), wanted);
  if (std::isinf(step)) {
    fail("quantize", spec.format->name, " can't hold values this large: a scale of ",
         std::abs(peak), " overflows ", steps.dtype());
  }
  store_scale(spec.scales.super_type, steps.data(), index, step);
}

void choose_steps(const Parts& fitted, const Parts& parts) {
  const Spec& spec = parts.spec;
  const Scalings own(fitted);
  const Scalings scalings(parts);
  std::vector<Scaling> peaks(parts.super_scales.size(), {0});
  for (int64_t group = 0, count = parts.scales.size(); group < count; ++group) {
    const Scaling scaling = own[group];
    Scaling& peak = peaks[scalings.super_group_of(group)];
    if (std::abs(scaling.scale) > std::abs(peak.scale)) peak.scale = scaling.scale;
    peak.offset = std::min(peak.offset, scaling.offset);
  }
  // A signed scale reaches further below zero than above.
  const bool is_signed = spec.scales.type == ScaleType::kSigned;
  const Multiples scales = Multiples::of(1, spec.scales.bits, is_signed);
  const Multiples offsets = Multiples::of(1, spec.scales.offset_bits, false);
  for (int64_t i = 0; i < std::ssize(peaks); ++i) {
    store_step(spec, parts.super_scales, i, peaks[i].scale, is_signed ? scales.low : scales.high);
    if (spec.format->has_offset()) {
      store_step(spec, parts.super_offsets, i, -peaks[i].offset, offsets.high);
    }
  }
}

double error_under(const Encoding& encoding, const Work& work, Scaling scaling) {
  round_under(encoding, work.group, scaling, work.codes);
  float sum = 0;
  for (int64_t i = 0; i < work.slice.count; ++i) {
    const float error = encoding.format().table[work.codes[i]] * scaling.scale + scaling.offset -
                        work.group.values[i];
    sum += error * error;
  }
  return sum;
}

// The best of the multiples on either side of a fitted scale and offset.
Scaling best_neighbour(const Encoding& encoding, const Work& work, const Choices& choices,
                       Scaling fitted) {
  const auto beside = [](const std::optional<Multiples>& multiples, float value, float side) {
    return multiples ? multiples->nearest(value + side * multiples->step) : 0;
  };
  Scaling best{beside(choices.scales, fitted.scale, 0), beside(choices.offsets, fitted.offset, 0)};
  double least = kInfinity;
  for (int corner = 0; corner < (choices.offsets ? 4 : 2); ++corner) {
    const Scaling each{beside(choices.scales, fitted.scale, corner % 2 == 0 ? -0.5F : 0.5F),
                       beside(choices.offsets, fitted.offset, corner < 2 ? -0.5F : 0.5F)};
    if (const double error = error_under(encoding, work, each); error < least) {
      least = error;
      best = each;
    }
  }
  return best;
}

}  // namespace

Choices choices_for(const Parts& parts, const Scalings& scalings, int64_t group) {
  const Spec& spec = parts.spec;
  const Scales& declared = spec.scales;
  if (!spec.is_nested() && !spec.has_coded_scales()) return {};
  const int64_t index = scalings.super_group_of(group);
  const auto step = [&](const Array& steps) {
    return scalings.decoder.number(declared.super_type,
                                   load_bits(steps.data(), size_of(steps.dtype()), index));
  };
  if (spec.is_nested()) {
    static const Codebook& book = codebook_of(find_format("dynamic8"));
    return {.nested = NestedScales{&book, &parts.nested_table, step(parts.super_scales),
                                   parts.constants.nested_offset}};
  }
  Choices choices{.scales = Multiples::of(step(parts.super_scales), declared.bits,
                                          declared.type == ScaleType::kSigned)};
  if (declared.offset == Offset::kCoded) {
    choices.offsets = Multiples::of(-step(parts.super_offsets), declared.offset_bits, false);
  }
  return choices;
}

void store_scaling(const Parts& parts, int64_t group, const Choices& choices, Scaling scaling) {
  const Scales& declared = parts.spec.scales;
  if (choices.nested) {
    store(parts.scales.data(), group, choices.nested->code(scaling.scale));
  } else if (choices.scales) {
    store(parts.scales.data(), group, choices.scales->code(scaling.scale));
  } else {
    store_scale(declared.type, parts.scales.data(), group, scaling.scale);
  }
  if (declared.offset == Offset::kFloat) {
    store_scale(declared.type, parts.offsets.data(), group, scaling.offset);
  } else if (declared.offset != Offset::kNone) {
    const Multiples offsets =
        choices.offsets.value_or(Multiples::of(-scaling.scale, declared.offset_bits, false));
    store(parts.offsets.data(), group, offsets.code(scaling.offset));
  }
}

Parts encode_super_groups(const Encoding& encoding, const ArrayView& w) {
  Encoding loose = encoding;
  loose.method = encoding.default_method;
  loose.spec.scales = {.offset = encoding.format().has_offset() ? Offset::kFloat : Offset::kNone};
  const Parts fitted = encode(loose, w);
  Parts parts(encoding.spec, fitted.codes);
  choose_steps(fitted, parts);

  const Scalings own(fitted);
  const Scalings scalings(parts);
  for_each_group(parts.spec, w, [&](const Work& work) {
    const Choices choices = choices_for(parts, scalings, work.index);
    const Scaling scaling = best_neighbour(encoding, work, choices, own[work.index]);
    store_scaling(parts, work.index, choices, scaling);
    round_under(encoding, work.group, scaling, work.codes);
    uint8_t* codes = parts.codes.data<uint8_t>() + work.slice.first;
    for (int64_t i = 0; i < work.slice.count; ++i) codes[i * work.slice.stride] = work.codes[i];
  });
  if (Refine* refine = encoding.method->refine) {
    refine(encoding.prepared_for(w), w, {0, parts.scales.size()}, parts);
  }
  return parts;
}

}  // namespace packmul::detail
