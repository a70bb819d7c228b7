#include "decoder/sequence.h"

#include <algorithm>
#include <array>

#include "base/check.h"
#include "decoder/checks.h"

namespace packmul::detail::lm {

using cpu::kPagePositions;
using cpu::kStripPositions;

CacheShape::CacheShape(const Model& model)
    : layers(std::ssize(model.layers)),
      kv_heads(model.kv_heads),
      head_size(model.head_size),
      dtype(model.precision == Precision::kFast ? DType::kFloat16 : DType::kFloat32) {
  const int64_t never = longest_short;
  for (const Layer& layer : model.layers) {
    if (!layer.rope || layer.rope->scaling != RopeScaling::kLongRope) continue;
    if (longest_short != never && longest_short != layer.rope->original_context) {
      fail("decoder", "LongRoPE's original context must be the same in every layer");
    }
    longest_short = layer.rope->original_context;
  }
}

int64_t Sequence::in_common(std::span<const int32_t> tokens) const {
  return std::mismatch(tokens.begin(), tokens.end(), tokens_.begin(), tokens_.end()).first -
         tokens.begin();
}

int64_t Sequence::of_use_to(std::span<const int32_t> prompt) const {
  if (is_long_ != (std::ssize(prompt) > shape_->longest_short)) return 0;
  return in_common(prompt.first(prompt.size() - 1));
}

void Sequence::extend(std::span<const int32_t> tokens) {
  const int64_t total = length() + std::ssize(tokens);
  if (is_long_ != (total > shape_->longest_short)) {
    is_long_ = !is_long_;
    cached_ = 0;
  }
  const int64_t bytes = shape_->page_bytes();
  pages_.resize(ceil_div(total, kPagePositions));
  for (int64_t index = cached_ / kPagePositions; index < std::ssize(pages_); ++index) {
    std::shared_ptr<std::byte>& page = pages_[index];
    // Unlike reading the count alone, changing it waits for a copy that has just let go.
    if (std::shared_ptr(page).use_count() == 2) continue;
    std::shared_ptr<std::byte> own = allocate_zeros(bytes);
    if (index * kPagePositions < cached_) copy_bytes(own.get(), page.get(), bytes);
    page = std::move(own);
  }
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
}

void Sequence::truncate(int64_t length) {
  tokens_.resize(length);
  cached_ = std::min(cached_, length);
  pages_.resize(ceil_div(cached_, kPagePositions));
}

std::byte* Sequence::keys_of(int64_t layer, int64_t head, int64_t page) const {
  return pages_[page].get() + (layer * shape_->kv_heads + head) * 2 * shape_->half_bytes();
}

Slice Sequence::key_slice(int64_t position) const {
  const int64_t strip = position % kPagePositions / kStripPositions;
  return {strip * kStripPositions * shape_->width() + position % kStripPositions, shape_->head_size,
          kStripPositions};
}

Slice Sequence::value_slice(int64_t position) const {
  return {(kPagePositions + position % kPagePositions) * shape_->width(), shape_->head_size};
}

void Sequence::write(const cpu::Kernels& kernels, int64_t layer, int64_t head, int64_t position,
                     const float* key, const float* value) {
  std::byte* page = keys_of(layer, head, position / kPagePositions);
  const DType dtype = shape_->dtype;
  const Slice keys = key_slice(position);
  const auto scatter = [&](const auto* elements) {
    for (int64_t i = 0; i < keys.count; ++i) store(page, keys.first + i * keys.stride, elements[i]);
  };
  if (dtype == DType::kFloat32) {
    scatter(key);
  } else {
    std::array<uint16_t, kLargestHead> halves;
    kernels.narrow(key, keys.count, dtype, halves.data());
    scatter(halves.data());
  }
  kernels.narrow(value, keys.count, dtype, page + value_slice(position).first * size_of(dtype));
}

void Sequence::read(int64_t layer, int64_t head, int64_t position, float* key, float* value) const {
  const std::byte* page = keys_of(layer, head, position / kPagePositions);
  read_floats(page, shape_->dtype, key_slice(position), key);
  read_floats(page, shape_->dtype, value_slice(position), value);
}

cpu::HeadPage Sequence::page(int64_t layer, int64_t head, int64_t index) const {
  const std::byte* keys = keys_of(layer, head, index);
  return {keys, keys + shape_->half_bytes(), shape_->dtype, shape_->width()};
}

}  // namespace packmul::detail::lm
