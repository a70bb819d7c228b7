// bitsandbytes' CPU rules for NF4, FP4 and dynamic 8-bit, and its double quantization.
#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "encode/groups.h"

namespace packmul::detail {
namespace {

// A tie goes to the lower entry, so both searches count the midpoints strictly below a value.
template <class Scaled>
void nearest_of_16(const Codebook& book, std::span<const float> values, Scaled scaled,
                   uint8_t* __restrict codes) {
  for (size_t i = 0; i < values.size(); ++i) {
    const float value = scaled(values[i]);
    int rank = 0;
    for (int j = 0; j < 15; ++j) rank += book.midpoints[j] < value ? 1 : 0;
    codes[i] = static_cast<uint8_t>(rank);
  }
  for (size_t i = 0; i < values.size(); ++i) codes[i] = book.codes[codes[i]];
}

template <class Scaled>
void nearest_of_256(const Codebook& book, std::span<const float> values, Scaled scaled,
                    uint8_t* __restrict codes) {
  // Scaling vectorizes and looking up does not, so they take turns. This table is in order already.
  std::array<float, 256> unit;
  for (size_t first = 0; first < values.size(); first += unit.size()) {
    const size_t count = std::min(unit.size(), values.size() - first);
    for (size_t i = 0; i < count; ++i) unit[i] = scaled(values[first + i]);
#pragma GCC unroll 4
    for (size_t i = 0; i < count; ++i) codes[first + i] = book.nearest(unit[i]);
  }
}

template <class Scaled>
void nearest(const Codebook& book, std::span<const float> values, Scaled scaled, uint8_t* codes) {
  (book.size == 16 ? nearest_of_16<Scaled> : nearest_of_256<Scaled>)(book, values, scaled, codes);
}

// The native CPU back end snaps each value to one of 65536 points before it looks for a code.
Scaling encode_on_grid(const Codebook& book, const Group& group, uint8_t* codes) {
  if (group.amax == 0) {
    std::fill_n(codes, group.values.size(), 0);
    return {0};
  }
  const float inverse = 1 / std::max(group.amax, 1e-38F);
  const auto snapped = [=](float w) {
    const float unit = std::clamp(w * inverse, -1.0F, 1.0F);
    const float point = std::trunc((unit + 1) * 0.5F * 65535 + 0.5F);
    return -1 + 2 * point / 65535;
  };
  nearest(book, group.values, snapped, codes);
  return {group.amax};
}

// One last place of the mean changes the nested codes, so this sums in the order of PyTorch on
// x86: rows of four 8-lane vectors go into a cascade, whose levels carry after 16 additions.
float mean_as_torch(std::span<const float> values) {
  const size_t lanes = values.size() < 8 ? 1 : 8;
  const size_t width = 4 * lanes;
  const auto add = [](float* sum, const float* terms, size_t count) {
    for (size_t j = 0; j < count; ++j) sum[j] += terms[j];
  };
  std::array<std::array<float, 32>, 4> levels{};
  size_t next = 0;
  for (size_t row = 1; next + width <= values.size(); ++row, next += width) {
    add(levels[0].data(), &values[next], width);
    for (size_t level = 1, period = 16; level < 4 && row % period == 0; ++level, period *= 16) {
      add(levels[level].data(), levels[level - 1].data(), width);
      levels[level - 1].fill(0);
    }
  }
  float* sum = levels[0].data();
  for (size_t level = 1; level < 4; ++level) add(sum, levels[level].data(), width);
  for (; next + lanes <= values.size(); next += lanes) add(sum, &values[next], lanes);
  for (size_t vector = 1; vector < 4; ++vector) add(sum, sum + vector * lanes, lanes);
  const std::span<const float> rest = values.subspan(next);
  const float total =
      std::accumulate(sum, sum + lanes, std::accumulate(rest.begin(), rest.end(), 0.0F));
  return total / static_cast<float>(std::max<size_t>(values.size(), 1));
}

}  // namespace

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
      if (each.family == Family::kCodebook) all.emplace(&each, each);
    }
    return all;
  }();
  return books.at(&format);
}

Scaling encode_codebook(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Codebook& book = *encoding.codebook;
  if (encoding.grid_rounding && book.size == 256) return encode_on_grid(book, group, codes);
  const float amax = std::max(group.amax, 1e-38F);
  if (std::ssize(group.values) < encoding.spec.group_size) {
    nearest(book, group.values, [=](float w) { return w / amax; }, codes);
    return {amax};
  }
  const float inverse = 1 / amax;
  nearest(book, group.values, [=](float w) { return w * inverse; }, codes);
  return {group.amax};
}

void nest_scales(const Encoding& encoding, Parts& parts) {
  const std::span<float> scales(parts.scales.data<float>(), parts.scales.size());
  const float mean = mean_as_torch(scales);
  if (std::isinf(mean)) fail("quantize", "the scales are too large for double_quant to average");
  for (float& scale : scales) scale -= mean;

  const int64_t group_size = parts.spec.format->bits == 8 ? parts.spec.group_size : 256;
  const ArrayView centred{scales.data(), DType::kFloat32, {std::ssize(scales)}};
  const Parts nested = encode(
      make_encoding("quantize", centred, "dynamic8",
                    {.group_size = group_size, .rounding = encoding.grid_rounding ? "grid" : ""}),
      centred);
  parts.spec.scale_dtype = DType::kUInt8;
  parts.spec.nested_group_size = group_size;
  parts.scales = nested.codes.relabel(DType::kUInt8, parts.scales.shape());
  parts.nested_scales = nested.scales;
  parts.constants.nested_offset = mean;
}

}  // namespace packmul::detail
