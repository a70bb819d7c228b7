#include "base/memory.h"

#include <new>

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

// The mapping starts on a huge page and ends with the data, so its tail takes small pages and
// nothing is held beyond what was asked for.
std::shared_ptr<std::byte> map_pages(int64_t bytes) {
  const int64_t length = round_up(bytes, sysconf(_SC_PAGESIZE));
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
  return {start, [length](std::byte* data) { munmap(data, length); }};
}
#endif

std::shared_ptr<std::byte> from_heap(int64_t bytes) {
  static constexpr std::align_val_t kAlignment{kCacheLine};
  return {static_cast<std::byte*>(::operator new(static_cast<size_t>(bytes), kAlignment)),
          [](std::byte* data) { ::operator delete(data, kAlignment); }};
}

}  // namespace

std::shared_ptr<std::byte> allocate(int64_t bytes) {
#ifdef __linux__
  if (bytes >= kSmallestMapping) return map_pages(bytes);
#endif
  return from_heap(bytes);
}

std::shared_ptr<std::byte> allocate_briefly(int64_t bytes) {
  constexpr int64_t kLargestReused = int64_t{8} << 20;
  return bytes > kLargestReused ? allocate(bytes) : from_heap(bytes);
}

}  // namespace packmul::detail
