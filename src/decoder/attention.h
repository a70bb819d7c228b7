// Sharing a step's attention among threads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "decoder/sequence.h"

namespace packmul::detail::lm {

/// Consecutive positions of one sequence, as consecutive rows of a step.
struct Stretch {
  Sequence* sequence;
  int64_t position;  ///< Of the first.
  int64_t row;
  int64_t count;
};

struct AttentionRules {
  int64_t layer;
  int64_t heads;
  float scale;
  float cap;
  int64_t window;
  std::vector<float> sinks;
};

/// Working memory for attention, one layer at a time.
class Attention {
 public:
  /// Attends from the rows of `stretches`, whose keys and values are in the cache. Row r's queries
  /// start at `queries + r * stride`.
  void run(const cpu::Kernels& kernels, const AttentionRules& rules,
           std::span<const Stretch> stretches, const float* queries, int64_t stride);

  /// All the heads' results for a row, numbered over the stretches' rows alone. Threads may
  /// finish different rows at once.
  const float* finish(int64_t row);

 private:
  /// Some queries of one key-value head, numbered by position and then by head within its group.
  struct Tile {
    Stretch stretch;
    int64_t first_result;  ///< The stretch's first row among the results.
    int64_t kv_head;
    int64_t first;
    int64_t count;
    int64_t first_page;
    int64_t pages;
    /// If each page is a task of its own, where their softmaxes start. Otherwise negative.
    int64_t spilled;
  };

  struct Task {
    int64_t tile;
    int64_t page;  ///< Within the tile's, if it is spilled.
  };

  struct Query {
    int64_t offset;  ///< Of its position in the stretch.
    int64_t head;
  };

  void cut(std::span<const Stretch> stretches);
  void run_task(const Task& task, const float* queries, int64_t stride);
  Query query(const Tile& tile, int64_t index) const;
  int64_t first_visible(int64_t position) const;
  cpu::Visible visible(int64_t position, int64_t page) const;
  void begin_softmax(int64_t head, float* softmax) const;
  void end_softmax(const float* softmax, int64_t row, int64_t head);

  const cpu::Kernels* kernels_ = nullptr;
  const AttentionRules* rules_ = nullptr;
  int64_t group_ = 0;
  int64_t head_size_ = 0;
  int64_t width_ = 0;

  std::vector<Tile> tiles_;
  std::vector<Task> tasks_;
  std::vector<int64_t> first_tile_of_row_;
  Buffer<float> spilled_;
  Buffer<float> results_;
};

}  // namespace packmul::detail::lm
