#include "encode/encode.h"

#include "encode/coded_scales.h"
#include "encode/groups.h"

namespace packmul::detail {
namespace {

[[noreturn]] void refuse_non_finite(const Spec& spec, const Work& work) {
  const std::span<const float> values = work.group.values;
  const auto bad =
      std::find_if(values.begin(), values.end(), [](float v) { return !std::isfinite(v); });
  const int64_t element = work.slice.first + (bad - values.begin()) * work.slice.stride;
  fail("quantize", spec.format->name, " can't hold the ", std::isnan(*bad) ? "NaN" : "Inf",
       " at index ", unravel(element, spec.shape));
}

}  // namespace

Parts encode(const Encoding& given, const ArrayView& w) {
  if (given.spec.has_coded_scales()) return encode_super_groups(given, w);
  const Encoding encoding = given.prepared_for(w);
  const Spec& spec = encoding.spec;
  Encoder* encoder = encoding.method->encoder.function;
  Parts parts(spec);
  parts.constants = encoding.constants;
  for_each_group(spec, w, [&](const Work& work) {
    const Slice& slice = work.slice;
    uint8_t* destination = parts.codes.data<uint8_t>() + slice.first;
    uint8_t* codes = slice.stride == 1 ? destination : work.codes;
    Scaling scaling{kNaN};
    if (is_finite(work.group)) {
      scaling = narrow("quantize", spec, work, encoder(encoding, work.group, codes));
    } else if (encoding.allows_nan) {
      std::fill_n(codes, slice.count, 0);
    } else {
      refuse_non_finite(spec, work);
    }
    if (codes != destination) {
      for (int64_t i = 0; i < slice.count; ++i) destination[i * slice.stride] = codes[i];
    }
    store_scaling(parts, work.index, {}, scaling);
  });
  return parts;
}

Parts encode(const Encoding& encoding, const ArrayView& w, bool double_quant) {
  if (double_quant && encoding.method->refine != nullptr) {
    // Which scales a group can have is known only once they have been nested.
    Parts parts = encode_by_default(encoding, w, true);
    encoding.method->refine(encoding.prepared_for(w), w, {0, parts.scales.size()}, parts);
    return parts;
  }
  Parts parts = encode(encoding, w);
  if (double_quant) nest_scales(encoding, parts);
  return parts;
}

Parts encode_by_default(const Encoding& encoding, const ArrayView& w, bool double_quant) {
  Encoding usual = encoding;
  usual.method = encoding.default_method;
  return encode(usual, w, double_quant);
}

void refine_by_search(const Encoding& encoding, const ArrayView& w, GroupRange groups,
                      Parts& parts) {
  const Spec& spec = parts.spec;
  Scalings scalings(parts);
  scalings.decoder.constants.tensor_scale = 1;  // an encoder's scale leaves it out
  for_each_group(spec, w, groups, [&](const Work& work) {
    if (!is_finite(work.group)) return;
    const Slice& slice = work.slice;
    const Choices choices = choices_for(parts, scalings, work.index);
    uint8_t* codes = parts.codes.data<uint8_t>() + slice.first;
    for (int64_t i = 0; i < slice.count; ++i) work.codes[i] = codes[i * slice.stride];
    const Scaling stored = scalings[work.index];
    const Scaling found = search(encoding, work.group, stored, work.codes, choices);
    for (int64_t i = 0; i < slice.count; ++i) codes[i * slice.stride] = work.codes[i];
    if (found.scale != stored.scale || found.offset != stored.offset) {
      store_scaling(parts, work.index, choices, found);
    }
  });
}

}  // namespace packmul::detail
