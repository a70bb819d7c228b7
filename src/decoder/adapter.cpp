#include "decoder/adapter.h"

#include <algorithm>

namespace packmul::detail::lm {
namespace {

cpu::Rows rows_of(const float* first, int64_t stride, int64_t count) {
  return {reinterpret_cast<const std::byte*>(first), stride * int64_t{sizeof(float)}, count};
}

}  // namespace

Raising::Raising(const cpu::Kernels& kernels, const Adapter& adapter)
    : kernels_(&kernels),
      rank_(adapter.up.shape.back()),
      outputs_(adapter.up.shape.rbegin()[1]),
      tiles_(ceil_div(outputs_, kLanes)) {
  const std::vector<float> up = floats_of(adapter.up);
  const int64_t rows = std::ssize(up) / rank_;
  lines_.resize(rows / outputs_ * tiles_ * rank_);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t output = row % outputs_;
    cpu::FloatLine* tile = &lines_[(row / outputs_ * tiles_ + output / kLanes) * rank_];
    for (int64_t i = 0; i < rank_; ++i) {
      tile[i].lanes[output % kLanes] = up[row * rank_ + i] * adapter.scale;
    }
  }
}

void Raising::accumulate(cpu::Rows lowered, int64_t matrix, int64_t tile,
                         cpu::FloatLine* sums) const {
  const auto* lines = reinterpret_cast<const std::byte*>(&lines_[(matrix * tiles_ + tile) * rank_]);
  kernels_->multiply_floats({lines, nullptr, nullptr, 0, rank_}, lowered, sums);
}

void Raising::add(const float* lowered, int64_t lowered_stride,
                  std::span<const cpu::Segment> segments, cpu::Schedule& schedule, float* out,
                  int64_t out_stride) const {
  const cpu::Output output{.data = out,
                           .dtype = DType::kFloat32,
                           .columns = outputs_,
                           .addend = out,
                           .addend_rows = true,
                           .stride = out_stride};
  schedule.cut(segments, outputs_, rank_, 1);
  parallel_for(schedule.size(), [&](int64_t index) {
    cpu::run_task(*kernels_, schedule[index], output, [&](const auto& task, auto& scratch) {
      const auto [first_row, rows, matrix] = task.segment;
      const cpu::Rows x = rows_of(lowered + first_row * lowered_stride, lowered_stride, rows);
      for (int64_t tile = 0; tile < task.tiles; ++tile) {
        accumulate(x, matrix, task.first_tile + tile, task.sums(scratch, tile));
      }
    });
  });
}

void Raising::add_row(const float* lowered, float* out) const {
  for (int64_t tile = 0; tile < tiles_; ++tile) {
    cpu::FloatLine sums{};
    accumulate(rows_of(lowered, rank_, 1), 0, tile, &sums);
    const int64_t first = tile * kLanes;
    kernels_->layers.add(sums.lanes.data(), 1, std::min<int64_t>(kLanes, outputs_ - first),
                         out + first);
  }
}

void EmbeddingAdapter::add_for_token(int32_t token, float* row) const {
  thread_local Buffer<float> buffer;
  float* column = buffer.reserve(raising_.rank());
  read_floats(down_->data, down_->dtype, {token, raising_.rank(), down_->shape[1]}, column);
  raising_.add_row(column, row);
}

}  // namespace packmul::detail::lm
