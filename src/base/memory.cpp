#include "base/memory.h"

#include <new>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace packmul::detail {
namespace {

#ifdef __linux__
constexpr int64_t kHugePage = int64_t{2} << 20;
// Below this, rounding up to whole pages would waste over 3%.
constexpr int64_t kSmallestMapping = int64_t{128} << 10;

int64_t whole_pages(int64_t bytes) { return round_up(bytes, sysconf(_SC_PAGESIZE)); }

// The mapping starts on a huge page and ends with the data, so its tail takes small pages and
// nothing is held beyond what was asked for.
std::byte* map_pages(int64_t length) {
  const int64_t slack = length >= kHugePage ? kHugePage : 0;
  void* region =
      mmap(nullptr, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();
  auto* start = static_cast<std::byte*>(region);
  if (slack > 0) {
    const auto skip = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % kHugePage);
    if (skip > 0) munmap(start, skip);
    start += skip;
    munmap(start + length, slack - skip);
    madvise(start, length, MADV_HUGEPAGE);
  }
  return start;
}

std::shared_ptr<std::byte> own_pages(std::byte* start, int64_t length) {
  return {start, [length](std::byte* data) { munmap(data, length); }};
}

// Hands out consecutive pages of a mapping, each lot of which goes back to the system by itself.
class Shelf {
 public:
  static constexpr int64_t kLength = 16 * kHugePage;

  Shelf() = default;
  Shelf(const Shelf&) = delete;
  Shelf& operator=(const Shelf&) = delete;
  ~Shelf() { give_up_rest(); }

  std::shared_ptr<std::byte> take(int64_t length) {
    if (length > left_) {
      give_up_rest();
      next_ = map_pages(kLength);
      left_ = kLength;
    }
    left_ -= length;
    return own_pages(std::exchange(next_, next_ + length), length);
  }

 private:
  void give_up_rest() {
    if (left_ > 0) munmap(next_, std::exchange(left_, 0));
  }

  std::byte* next_ = nullptr;
  int64_t left_ = 0;
};
#endif

std::shared_ptr<std::byte> from_heap(int64_t bytes) {
  static constexpr std::align_val_t kAlignment{kCacheLine};
  return {static_cast<std::byte*>(::operator new(static_cast<size_t>(bytes), kAlignment)),
          [](std::byte* data) { ::operator delete(data, kAlignment); }};
}

}  // namespace

std::shared_ptr<std::byte> allocate(int64_t bytes) {
#ifdef __linux__
  if (bytes >= kSmallestMapping)
    return own_pages(map_pages(whole_pages(bytes)), whole_pages(bytes));
#endif
  return from_heap(bytes);
}

std::shared_ptr<std::byte> allocate_zeros(int64_t bytes) {
  std::shared_ptr<std::byte> block = allocate(bytes);
#ifdef __linux__
  if (bytes >= kSmallestMapping) return block;
#endif
  std::memset(block.get(), 0, bytes);
  return block;
}

std::shared_ptr<std::byte> allocate_weight(int64_t bytes) {
#ifdef __linux__
  thread_local Shelf shelf;
  if (bytes >= kSmallestMapping && bytes <= Shelf::kLength / 4)
    return shelf.take(whole_pages(bytes));
#endif
  return allocate(bytes);
}

std::shared_ptr<std::byte> allocate_briefly(int64_t bytes) {
  constexpr int64_t kLargestReused = int64_t{8} << 20;
  return bytes > kLargestReused ? allocate(bytes) : from_heap(bytes);
}

}  // namespace packmul::detail
