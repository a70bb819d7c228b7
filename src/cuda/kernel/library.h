// The little of the standard library that the encoders use, since NVRTC has none of it.
#pragma once

using size_t = decltype(sizeof(0));

namespace std {

template <class To, class From>
constexpr To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <class T>
struct numeric_limits {
  static constexpr T quiet_NaN() { return bit_cast<T>(0x7FC00000U); }
  static constexpr T infinity() { return bit_cast<T>(0x7F800000U); }
  static constexpr T min() { return bit_cast<T>(0x00800000U); }
};

INLINE float abs(float value) { return fabsf(value); }
INLINE float rint(float value) { return rintf(value); }
INLINE float trunc(float value) { return truncf(value); }
INLINE float ceil(float value) { return ceilf(value); }
INLINE float floor(float value) { return floorf(value); }
INLINE double log2(double value) { return ::log2(value); }
INLINE float exp2(float value) { return static_cast<float>(::exp2(double{value})); }
INLINE bool isnan(float value) { return value != value; }
INLINE bool isinf(float value) { return abs(value) == numeric_limits<float>::infinity(); }
INLINE bool isfinite(float value) { return abs(value) < numeric_limits<float>::infinity(); }

template <class T>
struct span {
  T* first;
  size_t count;

  size_t size() const { return count; }
  T* begin() const { return first; }
  T* end() const { return first + count; }
  T& operator[](size_t index) const { return first[index]; }
};

template <class T>
void fill_n(T* first, size_t count, int value) {
  for (size_t i = 0; i < count; ++i) first[i] = static_cast<T>(value);
}

template <class T, class Matches>
T* find_if(T* first, T* last, Matches matches) {
  while (first != last && !matches(*first)) ++first;
  return first;
}

}  // namespace std
