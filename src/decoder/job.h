// One completion: what was asked for, and how far it has come.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "decoder/guesses.h"
#include "decoder/prefixes.h"
#include "decoder/sampling.h"

namespace packmul::detail::lm {

struct Order {
  std::vector<int32_t> prompt;
  Sampling sampling = {};
  int64_t most_new_tokens = 1;
  std::vector<int32_t> end_tokens = {};
  bool speculate = true;
  /// If given, each token is scored, along with this many of the likeliest.
  std::optional<int64_t> alternatives = std::nullopt;
};

/// `kFailed` is for logits that are not finite, and comes with `kNoToken`.
enum class Finish : uint8_t { kNotYet, kEndToken, kLength, kFailed };

struct NewToken {
  int64_t job;
  int32_t token;
  Finish finish;
  /// How many of the prompt's tokens were found in a cache, and not read.
  int64_t reused;
  /// If they were ordered: this token, and then the likeliest in order.
  std::vector<Scored> scores;
};

struct Job {
  int64_t length() const { return std::ssize(tokens); }
  /// Whether all that it has left to read is its newest token.
  bool is_decoding() const { return caches.main.cached() + 1 == length(); }

  int64_t id;
  Order order;
  /// The prompt, which is moved here, and the tokens made since.
  std::vector<int32_t> tokens;
  int64_t prompt_length;
  /// Empty while it waits.
  Caches caches;
  int64_t reused = 0;
  Guesses guesses = {};

  // Within a step: how many rows it has, where its logits start, and what came of them.
  int64_t rows = 0;
  int64_t first_output = 0;
  std::vector<NewToken> made = {};
};

}  // namespace packmul::detail::lm
