// Once it has warmed up, a step of the decoder allocates nothing. This replaces `operator new`, so
// it is a program of its own, apart from those that the sanitizers run.
#include <cstdlib>
#include <new>

#include "small_model.h"

namespace {

thread_local int64_t allocations = 0;

void* counted(size_t bytes, size_t alignment) {
  ++allocations;
  void* block = nullptr;
  if (posix_memalign(&block, alignment, bytes) != 0) throw std::bad_alloc();
  return block;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
void* operator new(size_t bytes) { return counted(bytes, alignof(std::max_align_t)); }
void* operator new(size_t bytes, std::align_val_t to) {
  return counted(bytes, static_cast<size_t>(to));
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, std::align_val_t) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t, std::align_val_t) noexcept {
  std::free(block);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace packmul::test {
namespace {

TEST(Allocations, AWarmStepMakesNone) {
  const SmallModel small(Precision::kFast, 4, 2, 16, 0);
  const lm::Decoder decoder(small.model);
  std::vector<lm::Cache> caches(2, decoder.make_cache());
  std::array<int32_t, 2> tokens{1, 2};
  const std::array<lm::Feed, 2> feeds{
      {{caches.data(), {tokens.data(), 1}}, {&caches[1], {&tokens[1], 1}}}};
  const std::array<lm::Sampling, 2> samplings{{{}, {1.1F, 1, 9, 0.9F}}};
  const auto count_over_steps = [&](int threads) {
    set_num_threads(threads);
    for (lm::Cache& cache : caches) cache.truncate(std::min<int64_t>(cache.tokens().size(), 1));
    const int64_t before = allocations;
    for (int step = 0; step < 50; ++step) decoder.next_tokens(feeds, samplings, tokens);
    return allocations - before;
  };
  EXPECT_GT(count_over_steps(1), 0);
  count_over_steps(3);
  EXPECT_EQ(count_over_steps(1), 0);
  EXPECT_EQ(count_over_steps(3), 0);
}

}  // namespace
}  // namespace packmul::test
