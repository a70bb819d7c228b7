// Runs an encoder over every group of an array, for `quantize`, `fake_quantize` and the operands of
// `gmm`. A team of threads shares each group, an octet at a time.
#pragma once

#include "cuda/kernel/groups.h"

using Arguments = EncodeArguments;

struct Shared {};

INLINE float round_scale(ScaleType type, float scale) {
  return type == ScaleType::kFloat16    ? round_to(DType::kFloat16, scale)
         : type == ScaleType::kBFloat16 ? round_to(DType::kBFloat16, scale)
                                        : scale;
}

INLINE void put_scale(ScaleType type, uint8_t* scales, int64_t position, float scale) {
  switch (type) {
    case ScaleType::kFloat16: put(scales, position, to_f16(scale)); break;
    case ScaleType::kBFloat16: put(scales, position, to_bf16(scale)); break;
    case ScaleType::kE8M0: put(scales, position, to_e8m0(scale)); break;
    case ScaleType::kE4M3: put(scales, position, to_e4m3(scale)); break;
    default: put(scales, position, scale);
  }
}

/// Where a group, counted in the tensor's order, has its place among a field's numbers.
INLINE int64_t position_of(const WeightArguments& shape, int64_t group) {
  if (shape.rows_start_groups == 0) return group;
  const int64_t line = group / shape.inner;
  const int64_t overall = line / shape.groups_per_row * shape.inner + group % shape.inner;
  const Row row = find_row(shape, overall / shape.rows, overall % shape.rows);
  return row.panel * shape.groups_per_row + line % shape.groups_per_row * row.step + row.lane;
}

INLINE void put_scaling(const Arguments& given, uint8_t* scales, int64_t group, Scaling scaling) {
  const WeightArguments& shape = given.weight;
  if (given.nests != 0) {
    put(scales + shape.super_scales.at, group, scaling.scale);
    return;
  }
  const int64_t position = position_of(shape, group);
  const auto type = ScaleType(given.scale_type);
  put_scale(type, scales + shape.scales.at, position, scaling.scale);
  if (kHasOffset) put_scale(type, scales + shape.offsets.at, position, scaling.offset);
}

INLINE void put_code(const Arguments& given, uint8_t* out, int64_t element, uint8_t code) {
  const WeightArguments& shape = given.weight;
  out[given.nests != 0 ? shape.scales.at + position_of(shape, element) : element] = code;
}

INLINE void run(Thread self, Shared&, const Arguments& given, const uint8_t* in, uint8_t* out,
                uint8_t* scales, const uint8_t* peak, uint8_t* fault) {
  const int team = int(given.team);
  const int member = self.index % team;
  const int64_t index = self.block * (kThreads / team) + self.index / team;
  const Stretch all = index < given.groups ? elements_of(given, index) : Stretch{0, 0, 1};
  const float centre = given.nests != 0 ? get<float>(scales + kNestedOffsetAt, 0) : 0.0F;
  const auto read = [&](int64_t skipped) {
    Floats values = get_floats(in, int(given.in.dtype), given.in.aligned != 0, after(all, skipped));
    UNROLLED for (float& value : values.at) value -= centre;
    return values;
  };

  Extremes extremes;
  for (int64_t skipped = member * kOctet; skipped < all.count; skipped += team * kOctet) {
    const Floats values = read(skipped);
    UNROLLED for (int i = 0; i < kOctet; ++i) {
      if (skipped + i < all.count) extremes.take(values.at[i]);
    }
  }
  for (int distance = 1; distance < team; distance *= 2) {
    extremes.take({__shfl_xor_sync(~0U, extremes.low, distance),
                   __shfl_xor_sync(~0U, extremes.high, distance)});
  }

  const Codebook codebook;
  const Encoding encoding = make_encoding(given, codebook, peak);
  if (given.keeps_constants != 0 && index == 0 && member == 0) put(scales, 0, encoding.constants);

  const int dtype = int(given.out.dtype);
  for (int64_t skipped = member * kOctet; skipped < all.count; skipped += team * kOctet) {
    Floats values = read(skipped);
    const Group group = extremes.group({values.at, kOctet}, all.count);
    uint8_t codes[kOctet]{};
    Scaling scaling{kNaN};
    if (!std::isnan(group.amax)) scaling = encode_group(encoding, group, codes);
    scaling = {round_scale(ScaleType(given.scale_type), scaling.scale),
               round_scale(ScaleType(given.scale_type), scaling.offset)};
    const bool overflows = std::isinf(scaling.scale) || std::isinf(scaling.offset);
    if (overflows) scaling.scale = kNaN;
    if (overflows || (std::isnan(group.amax) && given.allows_nan == 0)) {
      put(fault, 0, int32_t{kBadValues});
    }
    if (skipped == 0 && given.writes != kWriteValues) put_scaling(given, scales, index, scaling);

    const Stretch own = after(all, skipped);
    if (given.writes == kWriteCodes) {
      UNROLLED for (int i = 0; i < kOctet; ++i) {
        if (i < own.count) put_code(given, out, own.first + i * own.stride, codes[i]);
      }
      continue;
    }
    const float scale = scaling.scale * encoding.constants.tensor_scale;
    UNROLLED for (int i = 0; i < kOctet; ++i) {
      const float entry = encoding.format().table[codes[i]];
      const float value = kHasOffset ? entry * scale + scaling.offset : entry * scale;
      values.at[i] = given.writes == kWriteElements ? entry : saturated(dtype, value);
    }
    put_floats(out, dtype, given.out.aligned != 0, own, values);
  }
}
