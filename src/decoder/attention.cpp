#include "decoder/attention.h"

#include <algorithm>
#include <array>

#include "base/threads.h"
#include "decoder/checks.h"

namespace packmul::detail::lm {
namespace {

using cpu::kPagePositions;
using cpu::softmax_floats;
using cpu::SoftmaxTotals;

// Queries that share one pass over the cache. A multiple of the height of every register tile.
constexpr int64_t kTileQueries = 96;
// A stretch this short has too few tiles for the threads, so its pages are shared among them.
constexpr int64_t kMostSpilledPositions = 8;

}  // namespace

void Attention::run(const cpu::Kernels& kernels, const AttentionRules& rules,
                    std::span<const Stretch> stretches, const float* queries, int64_t stride) {
  const CacheShape& shape = stretches.front().sequence->shape();
  kernels_ = &kernels;
  rules_ = &rules;
  group_ = rules.heads / shape.kv_heads;
  head_size_ = shape.head_size;
  width_ = shape.width();
  cut(stretches);
  parallel_for(std::ssize(tasks_), [&](int64_t i) { run_task(tasks_[i], queries, stride); });
}

void Attention::cut(std::span<const Stretch> stretches) {
  tiles_.clear();
  tasks_.clear();
  first_tile_of_row_.clear();
  int64_t softmaxes = 0;
  for (const Stretch& stretch : stretches) {
    const int64_t first_result = std::ssize(first_tile_of_row_);
    first_tile_of_row_.resize(first_result + stretch.count, std::ssize(tiles_));
    const int64_t queries = stretch.count * group_;
    for (int64_t kv_head = 0; kv_head < rules_->heads / group_; ++kv_head) {
      for (int64_t first = 0; first < queries; first += kTileQueries) {
        const int64_t count = std::min(kTileQueries, queries - first);
        const int64_t page = first_visible(stretch.position + first / group_) / kPagePositions;
        const int64_t last = stretch.position + (first + count - 1) / group_;
        const int64_t pages = last / kPagePositions + 1 - page;
        const bool spills = stretch.count <= kMostSpilledPositions;
        for (int64_t i = 0; i < (spills ? pages : 1); ++i)
          tasks_.push_back({std::ssize(tiles_), i});
        tiles_.push_back(
            {stretch, first_result, kv_head, first, count, page, pages, spills ? softmaxes : -1});
        if (spills) softmaxes += pages * count;
      }
    }
  }
  spilled_.reserve(softmaxes * softmax_floats(width_));
  results_.reserve(std::ssize(first_tile_of_row_) * rules_->heads * head_size_);
}

void Attention::run_task(const Task& task, const float* queries, int64_t stride) {
  const Tile& tile = tiles_[task.tile];
  const int64_t size = softmax_floats(width_);
  thread_local Buffer<float> scratch;
  float* scaled = scratch.reserve(3 * kTileQueries * size);
  float* of_page = scaled + tile.count * width_;
  float* merged = of_page + tile.count * size;

  std::fill_n(scaled, tile.count * width_, 0.0F);
  std::array<Query, kTileQueries> own;
  for (int64_t i = 0; i < tile.count; ++i) {
    own[i] = query(tile, i);
    const float* from = queries + (tile.stretch.row + own[i].offset) * stride;
    kernels_->layers.add(from + own[i].head * head_size_, rules_->scale, head_size_,
                         scaled + i * width_);
  }
  std::array<cpu::Visible, kTileQueries> seen;
  const auto attend = [&](int64_t page, float* softmaxes) {
    for (int64_t i = 0; i < tile.count; ++i) {
      seen[i] = visible(tile.stretch.position + own[i].offset, page);
    }
    kernels_->layers.attend(tile.stretch.sequence->page(rules_->layer, tile.kv_head, page), scaled,
                            seen.data(), tile.count, rules_->cap, softmaxes);
  };
  if (tile.spilled >= 0) {
    attend(tile.first_page + task.page,
           spilled_.data() + (tile.spilled + task.page * tile.count) * size);
    return;
  }
  for (int64_t i = 0; i < tile.count; ++i) begin_softmax(own[i].head, merged + i * size);
  for (int64_t page = tile.first_page; page < tile.first_page + tile.pages; ++page) {
    attend(page, of_page);
    for (int64_t i = 0; i < tile.count; ++i) {
      if (seen[i].begin == seen[i].end) continue;
      kernels_->layers.merge(of_page + i * size, width_, merged + i * size);
    }
  }
  for (int64_t i = 0; i < tile.count; ++i) {
    end_softmax(merged + i * size, tile.first_result + own[i].offset, own[i].head);
  }
}

const float* Attention::finish(int64_t row) {
  const Tile* tiles = &tiles_[first_tile_of_row_[row]];
  const int64_t size = softmax_floats(width_);
  const int64_t offset = row - tiles->first_result;
  const int64_t tiles_per_head = ceil_div(tiles->stretch.count * group_, kTileQueries);
  alignas(kCacheLine) std::array<float, softmax_floats(kLargestHead)> merged;
  for (int64_t head = 0; tiles->spilled >= 0 && head < rules_->heads; ++head) {
    const int64_t index = offset * group_ + head % group_;
    const Tile& tile = tiles[head / group_ * tiles_per_head + index / kTileQueries];
    begin_softmax(head, merged.data());
    for (int64_t page = 0; page < tile.pages; ++page) {
      const cpu::Visible seen = visible(tile.stretch.position + offset, tile.first_page + page);
      if (seen.begin == seen.end) continue;
      const int64_t at = tile.spilled + page * tile.count + index % kTileQueries;
      kernels_->layers.merge(spilled_.data() + at * size, width_, merged.data());
    }
    end_softmax(merged.data(), row, head);
  }
  return results_.data() + row * rules_->heads * head_size_;
}

Attention::Query Attention::query(const Tile& tile, int64_t index) const {
  return {(tile.first + index) / group_, tile.kv_head * group_ + (tile.first + index) % group_};
}

int64_t Attention::first_visible(int64_t position) const {
  return rules_->window > 0 ? std::max<int64_t>(position + 1 - rules_->window, 0) : 0;
}

cpu::Visible Attention::visible(int64_t position, int64_t page) const {
  const auto within = [&](int64_t at) {
    return static_cast<int>(std::clamp<int64_t>(at - page * kPagePositions, 0, kPagePositions));
  };
  return {within(first_visible(position)), within(position + 1)};
}

void Attention::begin_softmax(int64_t head, float* softmax) const {
  std::fill_n(softmax, width_, 0.0F);
  store(
      softmax + width_, 0,
      rules_->sinks.empty() ? SoftmaxTotals{-kInfinity, 0} : SoftmaxTotals{rules_->sinks[head], 1});
}

void Attention::end_softmax(const float* softmax, int64_t row, int64_t head) {
  const float inverse = 1 / load<SoftmaxTotals>(softmax + width_).weight;
  float* out = results_.data() + (row * rules_->heads + head) * head_size_;
  for (int64_t i = 0; i < head_size_; ++i) out[i] = softmax[i] * inverse;
}

}  // namespace packmul::detail::lm
