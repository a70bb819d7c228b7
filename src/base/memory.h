#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

namespace packmul::detail {

inline constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/// Uninitialized bytes on a cache line, for long-lived arrays. Large blocks come
/// straight from the system, in huge pages where it has them, and go straight back.
std::shared_ptr<std::byte> allocate(int64_t bytes);

/// The same, as zeros. Large blocks take no memory until they are written.
std::shared_ptr<std::byte> allocate_zeros(int64_t bytes);

/// For a packed weight. Small ones share huge pages, which makes one row about a tenth quicker on
/// Zen 3, and costs each thread that makes them at most one such page.
std::shared_ptr<std::byte> allocate_weight(int64_t bytes);

/// For the length of one call. Up to some megabytes the heap is quicker, since it hands
/// back pages that are already there.
std::shared_ptr<std::byte> allocate_briefly(int64_t bytes);

/// Uninitialized working memory that is kept from one use to the next.
template <class T>
class Buffer {
 public:
  /// Growing loses the content.
  T* reserve(int64_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      bytes_.reset();
      bytes_ = allocate_briefly(count * int64_t{sizeof(T)});
      capacity_ = count;
    }
    return data();
  }

  T* data() const { return reinterpret_cast<T*>(bytes_.get()); }

 private:
  std::shared_ptr<std::byte> bytes_;
  int64_t capacity_ = 0;
};

/// Element `index` of an array of T that may be misaligned.
template <class T>
T load(const void* array, int64_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(array) + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <class T>
void store(void* array, int64_t index, T value) {
  std::memcpy(static_cast<std::byte*>(array) + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

/// `memcpy` that allows the null pointers of empty arrays.
inline void copy_bytes(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, static_cast<size_t>(bytes));
}

}  // namespace packmul::detail
