// The caches of completions that are over, kept for prompts that begin the same way.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "decoder/sequence.h"

namespace packmul::detail::lm {

/// A sequence as the model has read it, and as its draft model has.
struct Caches {
  void truncate(int64_t length);

  Sequence main;
  std::optional<Sequence> draft = std::nullopt;
};

/// Of the pages that they hold, each counted once however many share it.
int64_t bytes_of(std::span<const Caches* const> all);

class Prefixes {
 public:
  explicit Prefixes(int64_t most) : most_(most) {}

  /// Any that `caches` begins with is dropped, and past the limit so is the one longest unused.
  void keep(Caches caches);
  /// The last of the one longest unused, of which there must be one.
  void drop_a_page();
  void list(std::vector<const Caches*>& all) const;

  /// The longest start for `tokens` among these and `others`, which leaves a token to read.
  std::optional<Caches> start_for(std::span<const int32_t> tokens,
                                  std::span<const Caches* const> others);

 private:
  int64_t most_;
  std::list<Caches> kept_;  // the last used is last
};

}  // namespace packmul::detail::lm
