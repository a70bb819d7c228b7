#include "packmul/decoder.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "decoder/checks.h"
#include "decoder/engine.h"
#include "decoder/sampling.h"

namespace packmul::lm {

using detail::fail;
using detail::lm::CacheShape;
using detail::lm::Engine;
using detail::lm::Sequence;
using detail::lm::Step;

Cache::Cache(std::unique_ptr<Sequence> sequence) : sequence_(std::move(sequence)) {}
Cache::Cache(const Cache& other) : sequence_(std::make_unique<Sequence>(*other.sequence_)) {}
Cache::~Cache() = default;

Cache& Cache::operator=(const Cache& other) {
  if (this != &other) sequence_ = std::make_unique<Sequence>(*other.sequence_);
  return *this;
}

std::span<const int32_t> Cache::tokens() const { return sequence_->tokens(); }
int64_t Cache::nbytes() const { return sequence_->nbytes(); }

void Cache::truncate(int64_t length) {
  if (length < 0 || length > sequence_->length()) {
    fail("truncate", "the length must be from 0 to ", sequence_->length(), ", not ", length);
  }
  sequence_->truncate(length);
}

void Cache::read(int64_t layer, const MutableArrayView& keys,
                 const MutableArrayView& values) const {
  const CacheShape& shape = sequence_->shape();
  const int64_t length = sequence_->length();
  if (layer < 0 || layer >= shape.layers) {
    fail("read", "the layer must be from 0 to ", shape.layers - 1, ", not ", layer);
  }
  if (sequence_->cached() < length) fail("read", "a step that failed has emptied the cache");
  for (const auto* out : {&keys, &values}) {
    if (out->dtype != DType::kFloat32) fail<TypeError>("read", "needs float32, not ", out->dtype);
    detail::check_shape("read", "out", out->shape, {shape.kv_heads, length, shape.head_size});
  }
  detail::parallel_ranges(shape.kv_heads * length, shape.head_size, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      sequence_->read(layer, i / length, i % length,
                      static_cast<float*>(keys.data) + i * shape.head_size,
                      static_cast<float*>(values.data) + i * shape.head_size);
    }
  });
}

namespace {

void check_feeds(const Engine& engine, std::span<const Feed> feeds,
                 std::span<const Step::Request> requests, std::vector<const Cache*>& caches) {
  caches.clear();
  for (size_t i = 0; i < feeds.size(); ++i) {
    const Sequence* sequence = requests[i].sequence;
    if (sequence == nullptr || &sequence->shape() != engine.shape.get()) {
      fail("decoder", "a feed needs a cache that this decoder made");
    }
    if (const int64_t context = engine.model.context; requests[i].end > context) {
      fail("decoder", requests[i].end, " tokens are more than the context of ", context);
    }
    detail::lm::check_tokens(feeds[i].tokens, engine.vocabulary());
    caches.push_back(feeds[i].cache);
  }
  std::sort(caches.begin(), caches.end(), std::less());
  if (std::adjacent_find(caches.begin(), caches.end()) != caches.end()) {
    fail("decoder", "two feeds of one step have the same cache");
  }
}

int64_t count_outputs(std::span<const Feed> feeds) {
  int64_t rows = 0;
  for (const Feed& feed : feeds) {
    if (feed.tokens.empty()) fail("decoder", "there are no tokens to read");
    if (feed.outputs < 0 || feed.outputs > std::ssize(feed.tokens)) {
      fail("decoder", feed.tokens.size(), " tokens can't give ", feed.outputs, " rows of logits");
    }
    rows += feed.outputs;
  }
  return rows;
}

}  // namespace

// Extends the caches, and calls `body(workspace)` with a crew.
template <class Body>
void Decoder::run(std::span<const Feed> feeds, const Body& body) const {
  const Engine::Loan work = engine_->borrow();
  std::vector<int32_t>& tokens = work->tokens;
  tokens.clear();  // a copy, as a feed may be another cache's tokens, which are about to move
  for (const Feed& feed : feeds) {
    Sequence* sequence = feed.cache != nullptr ? feed.cache->sequence_.get() : nullptr;
    const int64_t length = sequence != nullptr ? sequence->length() : 0;
    work->requests.push_back({sequence, length + std::ssize(feed.tokens), feed.outputs});
    tokens.insert(tokens.end(), feed.tokens.begin(), feed.tokens.end());
  }
  check_feeds(*engine_, feeds, work->requests, work->caches);
  try {
    for (const int32_t* next = tokens.data(); const Feed& feed : feeds) {
      feed.cache->sequence_->extend({next, feed.tokens.size()});
      next += feed.tokens.size();
    }
    detail::with_crew([&] { body(*work); });
  } catch (...) {
    for (size_t i = 0; i < feeds.size(); ++i) {
      const Step::Request& request = work->requests[i];
      request.sequence->truncate(request.end - std::ssize(feeds[i].tokens));
    }
    throw;
  }
}

Decoder::Decoder(const Model& model) {
  detail::lm::check_model(model);
  engine_ = std::make_shared<Engine>(model);
}

int64_t Decoder::vocabulary() const { return engine_->vocabulary(); }
int64_t Decoder::context() const { return engine_->model.context; }
Cache Decoder::make_cache() const { return Cache(std::make_unique<Sequence>(engine_->shape)); }

void Decoder::forward(std::span<const Feed> feeds, const MutableArrayView& logits) const {
  const int64_t rows = count_outputs(feeds);
  if (logits.dtype != DType::kFloat32) {
    fail<TypeError>("decoder", "logits are float32, not ", logits.dtype);
  }
  const Shape& shape = logits.shape;
  if (shape.size() != 2 || shape[0] != rows || shape[1] != vocabulary()) {
    detail::check_shape("decoder", "the logits", shape, {rows, vocabulary()});
  }
  run(feeds, [&](Engine::Workspace& work) {
    work.step.run(work.requests, static_cast<float*>(logits.data));
  });
}

void Decoder::next_tokens(std::span<const Feed> feeds, std::span<const Sampling> samplings,
                          std::span<int32_t> tokens) const {
  const int64_t rows = count_outputs(feeds);
  if (samplings.size() != feeds.size() || std::ssize(tokens) != rows) {
    fail("decoder", "the feeds need ", feeds.size(), " samplings and room for ", rows,
         " tokens, not ", samplings.size(), " and ", tokens.size());
  }
  for (const Sampling& sampling : samplings) detail::lm::check_sampling(sampling);
  const int64_t width = vocabulary();
  run(feeds, [&](Engine::Workspace& work) {
    float* logits = work.logits.reserve(rows * width);
    work.step.run(work.requests, logits);
    detail::parallel_for(rows, [&](int64_t row) {
      size_t i = 0;
      int64_t end = feeds[0].outputs;
      while (end <= row) end += feeds[++i].outputs;
      const std::span<const int32_t> all = feeds[i].cache->tokens();
      tokens[row] = detail::lm::choose_token(work.step.kernels().layers,
                                             {logits + row * width, static_cast<size_t>(width)},
                                             all.first(all.size() - (end - row - 1)), samplings[i]);
    });
  });
}

int32_t sample(std::span<const float> logits, std::span<const int32_t> history,
               const Sampling& sampling) {
  if (logits.empty()) fail("sample", "there are no logits");
  detail::lm::check_sampling(sampling);
  detail::lm::check_tokens(history, std::ssize(logits));
  std::vector<float> copy(logits.begin(), logits.end());
  return detail::lm::choose_token(detail::cpu::active_kernels().layers, copy, history, sampling);
}

}  // namespace packmul::lm
