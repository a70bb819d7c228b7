// Reading and writing plain arrays. A type that is a constant costs no branch.
//
// The kernels in this folder are compiled both as CUDA and as Metal, so they keep to C++14 without
// lambdas, and name the memory of each pointer and reference. cuda/kernel/layer.h lists what they
// may use besides. Constants that are not defined here come from gpu/source.cpp.
#pragma once

#include "gpu/arguments.h"

struct Thread {
  int64_t block;
  int index;
  int warp;
};

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t pieces(int64_t count, int size) { return (count + size - 1) / size; }
INLINE float not_a_number() { return float_of(0x7FC00000U); }

template <class T>
INLINE T get(const DEVICE uint8_t* array, int64_t index) {
  return reinterpret_cast<const DEVICE T*>(array)[index];
}

template <class T>
INLINE void put(DEVICE uint8_t* array, int64_t index, T value) {
  reinterpret_cast<DEVICE T*>(array)[index] = value;
}

INLINE int64_t get_integer(const DEVICE uint8_t* array, int dtype, int64_t index) {
  return dtype == kInt32 ? int64_t(get<int32_t>(array, index)) : get<int64_t>(array, index);
}

/// One of the two 16-bit floats in a word.
INLINE float widen(int dtype, uint32_t pair, int which) {
  if (dtype == kFloat16) return float_of_half(uint16_t(pair >> 16 * which));
  return float_of(which == 0 ? pair << 16 : pair & 0xFFFF0000U);
}

INLINE uint32_t narrow_pair(int dtype, float first, float second) {
  return dtype == kFloat16 ? halves_of(first, second) : brains_of(first, second);
}

INLINE float get_float(const DEVICE uint8_t* array, int dtype, int64_t index) {
  if (dtype == kFloat32) return get<float>(array, index);
  if (dtype == kInt8) return float(get<int8_t>(array, index));
  return widen(dtype, get<uint16_t>(array, index), 0);
}

INLINE void put_float(DEVICE uint8_t* array, int dtype, int64_t index, float value) {
  if (dtype == kFloat32) {
    put(array, index, value);
  } else if (dtype == kInt8) {
    put(array, index, int8_t(value));
  } else {
    put(array, index, uint16_t(narrow_pair(dtype, value, 0.0F)));
  }
}

/// Clamps a finite value to the range of a type.
INLINE float saturated(int dtype, float value) {
  const uint32_t limit = dtype == kFloat16 ? 0x477FE000U : 0x7F7F0000U;
  const uint32_t magnitude = word_of(value) & 0x7FFFFFFFU;
  const bool beyond = dtype != kFloat32 && magnitude > limit && magnitude < 0x7F800000U;
  return beyond ? float_of(word_of(value) - magnitude + limit) : value;
}

struct Floats {
  float at[kOctet];
};

/// Up to an octet of an array's elements. The count may be anything; those beyond it don't exist.
struct Stretch {
  int64_t first;
  int64_t count;
  int64_t stride;
};

INLINE bool moves_whole(bool aligned, Stretch stretch) {
  return aligned && stretch.stride == 1 && stretch.count >= kOctet && stretch.first % kOctet == 0;
}

/// Padded with zeros.
INLINE Floats get_floats(const DEVICE uint8_t* array, int dtype, bool aligned, Stretch stretch) {
  Floats values;
  if (!moves_whole(aligned, stretch)) {
    UNROLLED for (int i = 0; i < kOctet; ++i) {
      const int64_t index = stretch.first + i * stretch.stride;
      values.at[i] = i < stretch.count ? get_float(array, dtype, index) : 0.0F;
    }
  } else if (dtype == kFloat32) {
    UNROLLED for (int part = 0; part < 2; ++part) {
      const Words words = get_words(array + stretch.first * 4 + part * 16);
      UNROLLED for (int i = 0; i < 4; ++i) values.at[part * 4 + i] = float_of(words.at[i]);
    }
  } else if (dtype == kInt8) {
    const uint64_t bytes = get<uint64_t>(array + stretch.first, 0);
    UNROLLED for (int i = 0; i < kOctet; ++i) values.at[i] = float(int8_t(bytes >> 8 * i));
  } else {
    const Words words = get_words(array + stretch.first * 2);
    UNROLLED for (int i = 0; i < kOctet; ++i) values.at[i] = widen(dtype, words.at[i / 2], i % 2);
  }
  return values;
}

INLINE void put_floats(DEVICE uint8_t* array, int dtype, bool aligned, Stretch stretch,
                       Floats values) {
  Words words;
  if (!moves_whole(aligned, stretch) || dtype == kInt8) {
    UNROLLED for (int i = 0; i < kOctet; ++i) {
      const int64_t index = stretch.first + i * stretch.stride;
      if (i < stretch.count) put_float(array, dtype, index, values.at[i]);
    }
  } else if (dtype == kFloat32) {
    UNROLLED for (int part = 0; part < 2; ++part) {
      UNROLLED for (int i = 0; i < 4; ++i) words.at[i] = word_of(values.at[part * 4 + i]);
      put_words(array + stretch.first * 4 + part * 16, words);
    }
  } else {
    UNROLLED for (int i = 0; i < 4; ++i) {
      words.at[i] = narrow_pair(dtype, values.at[2 * i], values.at[2 * i + 1]);
    }
    put_words(array + stretch.first * 2, words);
  }
}
