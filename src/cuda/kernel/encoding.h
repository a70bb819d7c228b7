// What encode/method.h is to the encoders on the CPU. With it, their own source runs on the GPU.
//
// An encoder chooses a scale from its group's extremes, and then treats each value by itself. So
// many threads can share a group: each is given the extremes of all of it, and some of its values.
#pragma once

#include "cuda/kernel/library.h"
#include "encode/scale_rule.h"
#include "gpu/kernel/scales.h"

enum class DType : uint8_t { kFloat32 = kFloat32, kFloat16 = kFloat16, kBFloat16 = kBFloat16 };
enum class Role : uint8_t { kWeight = kWeightRole, kActivation = kActivationRole };

#include "format/constants.h"

template <const uint32_t* Bits>
struct FloatTable {
  float operator[](int index) const { return from_bits(Bits[index]); }
};

struct Format {
  Element element = kElement;
  int bits = kBits;
  int exponent_bits = kExponentBits;
  float largest = from_bits(kLargest);
  FloatTable<kTable> table;
  struct {
    ScaleType type = kDeclaredScaleType;
    bool offset = kHasOffset;
  } scales;

  bool has_offset() const { return scales.offset; }
};

struct Codebook {
  uint8_t nearest(float value) const {
    int rank = 0;
    UNROLLED for (int step = 1 << (kBits - 1); step > 0; step /= 2) {
      if (midpoints[rank + step - 1] < value) rank += step;
    }
    return static_cast<uint8_t>(rank);
  }

  int size = 1 << kBits;
  const uint32_t* codes = kCodesInOrder;
  FloatTable<kMidpoints> midpoints;
};

struct Group {
  std::span<const float> values;
  float low;
  float high;
  float amax;
  int64_t whole_size;

  int64_t size() const { return whole_size; }
};

struct Encoding {
  struct {
    DType dtype;
    int64_t group_size;
  } spec;
  ScaleRule scale_rule;
  bool grid_rounding;
  Constants constants;
  const Codebook* codebook;
  Format own_format;

  const Format& format() const { return own_format; }
  float narrow(float value) const { return round_to(spec.dtype, value); }
};

using Encoder = Scaling(const Encoding& encoding, const Group& group, uint8_t* codes);
