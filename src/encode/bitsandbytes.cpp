// bitsandbytes' CPU rules for NF4, FP4 and dynamic 8-bit.
#include <algorithm>
#include <cmath>

#include "encode/method.h"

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
  constexpr size_t kTurn = 256;
  float unit[kTurn];
  for (size_t first = 0; first < values.size(); first += kTurn) {
    const size_t count = std::min(kTurn, values.size() - first);
    for (size_t i = 0; i < count; ++i) unit[i] = scaled(values[first + i]);
#pragma GCC unroll 4
    for (size_t i = 0; i < count; ++i) codes[first + i] = book.nearest(unit[i]);
  }
}

template <class Scaled>
void nearest(const Codebook& book, std::span<const float> values, Scaled scaled, uint8_t* codes) {
  // On a GPU the size is a constant. Direct calls let one search be inlined, and the other dropped.
  if (book.size == 16) {
    nearest_of_16(book, values, scaled, codes);
  } else {
    nearest_of_256(book, values, scaled, codes);
  }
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

}  // namespace

Scaling encode_codebook(const Encoding& encoding, const Group& group, uint8_t* codes) {
  const Codebook& book = *encoding.codebook;
  if (encoding.grid_rounding && book.size == 256) return encode_on_grid(book, group, codes);
  const float amax = std::max(group.amax, 1e-38F);
  if (group.size() < encoding.spec.group_size) {
    nearest(book, group.values, [=](float w) { return w / amax; }, codes);
    return {amax};
  }
  const float inverse = 1 / amax;
  nearest(book, group.values, [=](float w) { return w * inverse; }, codes);
  return {group.amax};
}

}  // namespace packmul::detail
