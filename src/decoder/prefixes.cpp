#include "decoder/prefixes.h"

#include <algorithm>
#include <utility>

namespace packmul::detail::lm {

void Caches::truncate(int64_t length) {
  main.truncate(std::min(main.length(), length));
  if (draft) draft->truncate(std::min(draft->length(), length));
}

int64_t bytes_of(std::span<const Caches* const> all) {
  std::vector<std::pair<const std::byte*, int64_t>> pages;
  const auto add = [&](const Sequence& sequence) {
    for (const auto& page : sequence.pages()) {
      pages.emplace_back(page.get(), sequence.shape().page_bytes());
    }
  };
  for (const Caches* caches : all) {
    add(caches->main);
    if (caches->draft) add(*caches->draft);
  }
  std::sort(pages.begin(), pages.end());
  pages.erase(std::unique(pages.begin(), pages.end()), pages.end());
  int64_t bytes = 0;
  for (const auto& page : pages) bytes += page.second;
  return bytes;
}

void Prefixes::keep(Caches caches) {
  caches.truncate(caches.main.cached());
  if (caches.main.length() == 0) return;
  kept_.remove_if([&](const Caches& old) {
    return old.main.is_long() == caches.main.is_long() &&
           old.main.in_common(caches.main.tokens()) == old.main.length();
  });
  kept_.push_back(std::move(caches));
  if (std::ssize(kept_) > most_) kept_.pop_front();
}

void Prefixes::drop_a_page() {
  Caches& oldest = kept_.front();
  oldest.truncate((std::ssize(oldest.main.pages()) - 1) * cpu::kPagePositions);
  if (oldest.main.length() == 0) kept_.pop_front();
}

void Prefixes::list(std::vector<const Caches*>& all) const {
  for (const Caches& caches : kept_) all.push_back(&caches);
}

std::optional<Caches> Prefixes::start_for(std::span<const int32_t> tokens,
                                          std::span<const Caches* const> others) {
  std::vector<const Caches*> all(others.begin(), others.end());
  list(all);
  const Caches* best = nullptr;
  int64_t longest = 0;
  for (const Caches* caches : all) {
    const int64_t length = std::min(caches->main.of_use_to(tokens), caches->main.cached());
    if (length > 0 && length >= longest) {
      best = caches;
      longest = length;
    }
  }
  if (best == nullptr) return std::nullopt;
  Caches start = *best;
  start.truncate(longest);

  const auto kept =
      std::find_if(kept_.begin(), kept_.end(), [&](const Caches& each) { return &each == best; });
  if (kept == kept_.end()) return start;
  // One that is continued is given up, which saves copying its last page.
  if (longest == best->main.length()) {
    kept_.erase(kept);
  } else {
    kept_.splice(kept_.end(), kept_, kept);
  }
  return start;
}

}  // namespace packmul::detail::lm
