// Running a language model on the CPU.
//
// On one instruction set, a sequence's logits are the same bits alone or in any batch, on any
// number of threads, and however its tokens are divided among calls. Under LongRoPE that holds
// among calls that end on the same side of the original context.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "packmul/model.h"

namespace packmul {
namespace detail::lm {
class Engine;
class Scheduler;
class Sequence;
}  // namespace detail::lm

namespace lm {

/// The tokens that one sequence has read, with their keys and values. It grows as needed.
/// A copy is cheap, and shares memory until the two differ. One thread may use a cache at a time.
class Cache {
 public:
  Cache(const Cache& other);
  Cache& operator=(const Cache& other);
  ~Cache();

  /// Valid until the cache next changes.
  std::span<const int32_t> tokens() const;
  /// The bytes set aside for keys and values, including any that copies share.
  int64_t nbytes() const;
  /// Forgets all but the first `length` tokens.
  void truncate(int64_t length);
  /// Copies out a layer's keys, after rotation, and values: float32 [kv_heads, tokens, head_size].
  /// Positions that have left the layer's window may hold anything.
  void read(int64_t layer, const MutableArrayView& keys, const MutableArrayView& values) const;

 private:
  friend class Decoder;
  explicit Cache(std::unique_ptr<detail::lm::Sequence> sequence);

  std::unique_ptr<detail::lm::Sequence> sequence_;
};

/// More tokens for a sequence.
struct Feed {
  Cache* cache = nullptr;
  std::span<const int32_t> tokens;
  /// How many of the last tokens to give logits for.
  int64_t outputs = 1;
};

/// How a token is chosen. The penalty applies first, then the temperature, `top_k`, `top_p` and
/// `min_p`.
struct Sampling {
  /// Divides the positive logits, and multiplies the negative ones, of tokens in the sequence.
  float repetition_penalty = 1;
  /// 0 takes the likeliest token.
  float temperature = 0;
  /// Keeps the likeliest so many, and those tied with them. 0 keeps all.
  int64_t top_k = 0;
  /// Keeps the likeliest until they have this share of the probability.
  float top_p = 1;
  /// Keeps those at least this many times as likely as the likeliest.
  float min_p = 0;
  /// The random draw depends on this and on the token's position, and on nothing else.
  uint64_t seed = 0;
};

/// In the place of a token, if a logit is NaN or the greatest is infinite. That is not thrown, so
/// that one sequence can't fail the others of its step.
inline constexpr int32_t kNoToken = -1;

/// The token that follows `history`, given its logits.
int32_t sample(std::span<const float> logits, std::span<const int32_t> history,
               const Sampling& sampling);

/// Cheap to copy, and safe to share between threads. If a call throws, its caches hold the tokens
/// that they held before.
class Decoder {
 public:
  /// Checks every shape, and plans every product. The arrays must stay as they are while it lives.
  explicit Decoder(const Model& model);

  int64_t vocabulary() const;
  int64_t context() const;
  Cache make_cache() const;

  /// Reads all the feeds in one step. `logits` is float32 [sum of their outputs, vocabulary].
  void forward(std::span<const Feed> feeds, const MutableArrayView& logits) const;

  /// The same, but it turns each row of logits into a token, by its feed's sampling.
  void next_tokens(std::span<const Feed> feeds, std::span<const Sampling> samplings,
                   std::span<int32_t> tokens) const;

 private:
  friend class detail::lm::Scheduler;
  template <class Body>
  void run(std::span<const Feed> feeds, const Body& body) const;

  std::shared_ptr<detail::lm::Engine> engine_;
};

}  // namespace lm
}  // namespace packmul
