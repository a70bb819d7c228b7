// Tables in order, and bitsandbytes' double quantization of scales into one.
#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/check.h"
#include "encode/encode.h"
#include "encode/mean.h"

namespace packmul::detail {

Codebook::Codebook(const Format& format) : size(1 << format.bits) {
  const Table& table = format.table;
  std::iota(codes.begin(), codes.begin() + size, 0);
  std::stable_sort(codes.begin(), codes.begin() + size,
                   [&](uint8_t a, uint8_t b) { return table[a] < table[b]; });
  midpoints.fill(kInfinity);
  for (int i = 0; i + 1 < size; ++i) midpoints[i] = (table[codes[i]] + table[codes[i + 1]]) / 2;
  for (uint32_t top = 0; top < ranks.size(); ++top) {
    const float lowest = from_bits(top << 16 | (top >> 15 != 0 ? 0xFFFF : 0));
    const auto* above = std::lower_bound(midpoints.begin(), midpoints.end(), lowest);
    ranks[top] = static_cast<uint8_t>(above - midpoints.begin());
  }
}

const Codebook& codebook_of(const Format& format) {
  static const auto books = [] {
    std::map<const Format*, Codebook> all;
    for (const Format& each : formats()) {
      if (each.element == Element::kListed) all.emplace(&each, each);
    }
    return all;
  }();
  return books.at(&format);
}

Spec with_nested_scales(Spec spec) {
  // For 8-bit codes, bitsandbytes nests in the groups that it was asked for.
  const int64_t usual = spec.format->double_quant.value_or(Scales{}).super_group;
  nest("quantize", spec, spec.format->bits == 8 ? spec.group_size : usual);
  return spec;
}

Encoding nested_encoding(const Encoding& outer, const ArrayView& scales) {
  return make_encoding("quantize", scales, "dynamic8",
                       {.group_size = with_nested_scales(outer.spec).scales.super_group,
                        .rounding = outer.grid_rounding ? "grid" : ""});
}

void nest_scales(const Encoding& encoding, Parts& parts) {
  const std::span<float> scales(parts.scales.data<float>(), parts.scales.size());
  const float mean = mean_as_torch(scales.data(), std::ssize(scales));
  if (std::isinf(mean)) fail("quantize", "the scales are too large for double_quant to average");
  for (float& scale : scales) scale -= mean;

  const ArrayView centred{scales.data(), DType::kFloat32, {std::ssize(scales)}};
  const Parts nested = encode(nested_encoding(encoding, centred), centred);
  parts.spec = with_nested_scales(parts.spec);
  parts.scales = nested.codes.relabel(DType::kUInt8, parts.scales.shape());
  parts.super_scales = nested.scales;
  parts.constants.nested_offset = mean;
}

}  // namespace packmul::detail
