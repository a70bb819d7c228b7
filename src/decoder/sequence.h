// A sequence's tokens, and its cache of keys and values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "cpu/kernels.h"
#include "decoder/weights.h"

namespace packmul::detail::lm {

/// A page holds `kPagePositions` of every layer and head, each head's keys before its values.
struct CacheShape {
  explicit CacheShape(const Model& model);

  int64_t width() const { return round_up(head_size, kLanes); }
  /// Of one head's keys, or its values.
  int64_t half_bytes() const { return cpu::kPagePositions * width() * size_of(dtype); }
  int64_t page_bytes() const { return layers * kv_heads * 2 * half_bytes(); }

  int64_t layers;
  int64_t kv_heads;
  int64_t head_size;
  DType dtype;
  /// Sequences longer than this take LongRoPE's long factors.
  int64_t longest_short = std::numeric_limits<int64_t>::max();
};

class Sequence {
 public:
  explicit Sequence(std::shared_ptr<const CacheShape> shape) : shape_(std::move(shape)) {}

  const CacheShape& shape() const { return *shape_; }
  std::span<const int32_t> tokens() const { return tokens_; }
  int64_t length() const { return std::ssize(tokens_); }
  /// How many of the tokens have their keys and values. Between steps, usually all.
  int64_t cached() const { return cached_; }
  bool is_long() const { return is_long_; }
  int64_t nbytes() const { return std::ssize(pages_) * shape_->page_bytes(); }
  std::span<const std::shared_ptr<std::byte>> pages() const { return pages_; }
  /// How many tokens both begin with.
  int64_t in_common(std::span<const int32_t> tokens) const;
  /// How many of its positions, once cached, would spare reading those of `prompt`. The last must
  /// be read for its logits.
  int64_t of_use_to(std::span<const int32_t> prompt) const;

  /// Takes more tokens, and makes room of its own for all that are not cached.
  void extend(std::span<const int32_t> tokens);
  void mark_cached(int64_t count) { cached_ += count; }
  void truncate(int64_t length);

  /// Threads may write different positions or heads at once.
  void write(const cpu::Kernels& kernels, int64_t layer, int64_t head, int64_t position,
             const float* key, const float* value);
  void read(int64_t layer, int64_t head, int64_t position, float* key, float* value) const;
  cpu::HeadPage page(int64_t layer, int64_t head, int64_t index) const;

 private:
  std::byte* keys_of(int64_t layer, int64_t head, int64_t page) const;
  Slice key_slice(int64_t position) const;
  Slice value_slice(int64_t position) const;

  std::shared_ptr<const CacheShape> shape_;
  std::vector<int32_t> tokens_;
  int64_t cached_ = 0;
  bool is_long_ = false;
  std::vector<std::shared_ptr<std::byte>> pages_;  // shared with copies until one writes
};

}  // namespace packmul::detail::lm
