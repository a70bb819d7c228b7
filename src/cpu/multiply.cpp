#include "cpu/multiply.h"

#include <algorithm>

namespace packmul::detail::cpu {
namespace {

// A product while it runs.
class Pass {
 public:
  Pass(const Activations& x, const PanelReader& reader)
      : plan_(reader.plan()), x_(x), geometry_(reader.geometry()), reader_(reader) {}

  void packed(const Task& task, Scratch& scratch) const {
    Multiply* kernel = plan_.precision == Precision::kFast
                           ? plan_.fast->packed[span_index(plan_.span)]
                           : plan_.exact->packed;
    for_each_chunk(task, kFastChunk, 1, scratch, [&](const Chunk& at) {
      apply(kernel, reader_.read(panel(task, at.tile), at.input, kFastChunk, scratch),
            geometry_.spec.format->bits, at, scratch);
    });
  }

  void fast_tiles(const Task& task, Scratch& scratch) const {
    Multiply* kernel = plan_.fast->tile[span_index(plan_.span)];
    auto* levels = reinterpret_cast<std::byte*>(scratch.tile.data());
    auto* after = reinterpret_cast<std::byte*>(scratch.second_tile.data());
    const auto zero = static_cast<uint8_t>(plan_.decoding->levels.zero - plan_.fast->level_bias);
    for_each_chunk(task, kFastChunk, 1, scratch, [&](const Chunk& at) {
      Weights weights = reader_.read(panel(task, at.tile), at.input, kFastChunk, scratch);
      plan_.fast->expand(weights, levels);
      weights.lines = levels;
      if (plan_.ragged) {
        plan_.kernels->split_levels(weights.depth / kBlock, scratch.boundaries.data(), zero, levels,
                                    after);
        apply(kernel, weights, 8, at, scratch);
        weights.lines = after;
        ++weights.scales;
      }
      apply(kernel, weights, 8, at, scratch);
    });
  }

  void rounded_tiles(const Task& task, Scratch& scratch) const {
    RoundWeights* round = plan_.fast->round[span_index(plan_.span)];
    for_each_chunk(task, kFastChunk, 1, scratch, [&](const Chunk& at) {
      const Weights codes = reader_.read(panel(task, at.tile), at.input, kFastChunk, scratch);
      round_and_apply(round, codes, at, scratch, [&] {
        static_assert(sizeof scratch.float_tiles >= kFastChunk * sizeof(FloatLine));
        auto* floats = reinterpret_cast<std::byte*>(scratch.float_tiles.data());
        plan_.exact->expand(codes, floats);
        return reinterpret_cast<FloatLine*>(floats);
      });
    });
  }

  void float_tiles(const Task& task, Scratch& scratch) const {
    const int width = plan_.kernels->float_tiles;
    for_each_chunk(task, kFloatChunk, width, scratch, [&](const Chunk& at) {
      const int64_t count = std::min<int64_t>(width, task.tiles - at.tile);
      int64_t depth = 0;
      for (int64_t i = 0; i < count; ++i) {
        depth = reader_
                    .decode(panel(task, at.tile + i), at.input, kFloatChunk, scratch,
                            scratch.float_tiles[i])
                    .depth;
      }
      multiply_tiles(*plan_.kernels, scratch.float_tiles.data(), count, depth, rows(task, at.input),
                     task.sums(scratch, at.tile));
    });
  }

  // Here the matrix's rows are the inputs, so each decoded panel is turned on its side.
  void transposed_tiles(const Task& task, Scratch& scratch) const {
    for_each_chunk(task, kFloatChunk, task.tiles, scratch, [&](const Chunk& at) {
      const int64_t depth = decode_turned(task, at.input, scratch);
      if (plan_.precision == Precision::kExact) {
        multiply_tiles(*plan_.kernels, scratch.float_tiles.data(), task.tiles, depth,
                       rows(task, at.input), task.sums(scratch, 0));
        return;
      }
      const int span = plan_.form.span;
      const int64_t padded = round_up(depth, span);
      for (int64_t tile = 0; tile < task.tiles; ++tile) {
        FloatLine* floats = scratch.float_tiles[tile].data();
        std::fill(floats + depth, floats + padded, FloatLine{});
        round_and_apply(
            plan_.kernels->round_floats[span_index(span)],
            {reinterpret_cast<const std::byte*>(floats), nullptr, nullptr, span, padded},
            {task, tile, at.input, at.patches}, scratch, [&] { return floats; });
      }
    });
  }

 private:
  struct Chunk {
    const Task& task;
    int64_t tile;
    int64_t input;
    std::span<const Patch> patches;
  };

  // A few rows wait on memory, so each panel is read straight through. Many rows would not stay in
  // cache for that, so all the task's panels pass over one chunk of them before the next. A visit
  // takes up to `width` panels.
  template <class Visit>
  void for_each_chunk(const Task& task, int64_t chunk, int64_t width, Scratch& scratch,
                      const Visit& visit) const {
    constexpr int64_t kCachedBytes = 256 << 10;  // half of Zen 3's second level
    const bool few = task.segment.rows * rows(task, 0).stride <= kCachedBytes;
    const int64_t together = few ? width : task.tiles;
    const int64_t depth =
        plan_.direction == Direction::kAlongGroups ? geometry_.columns : geometry_.rows;
    std::vector<Patch>& patches = scratch.patches;
    x_.find_patches(task.segment.first_row, task.segment.rows, patches);
    for (int64_t first = 0; first < task.tiles; first += together) {
      auto end = patches.begin();
      for (int64_t input = 0; input < depth; input += chunk) {
        const auto begin = end;
        while (end != patches.end() && end->input < input + chunk) ++end;
        for (int64_t tile = first; tile < std::min(first + together, task.tiles); tile += width) {
          visit({task, tile, input, {begin, end}});
        }
      }
    }
  }

  // One chunk of one panel, whose lines hold `bits` for each weight: all rows, then the patches.
  void apply(Multiply* kernel, const Weights& weights, int bits, const Chunk& at,
             Scratch& scratch) const {
    FloatLine* sums = at.task.sums(scratch, at.tile);
    kernel(weights, rows(at.task, at.input), sums);
    for (const Patch& patch : at.patches) {
      const int64_t skipped = patch.input - at.input;
      const Weights part{weights.lines + skipped / kBlock * bits * kLineBytes,
                         weights.scales + whole_spans(skipped, weights.span), weights.tables,
                         weights.span, std::min<int64_t>(kPatch, weights.depth - skipped)};
      kernel(part, x_.leftovers(patch), sums + (patch.first_row - at.task.segment.first_row));
    }
  }

  // `floats()` gives the weights' values, which are needed only for a second pass.
  template <class Floats>
  void round_and_apply(RoundWeights* round, const Weights& weights, const Chunk& at,
                       Scratch& scratch, const Floats& floats) const {
    const int span = span_index(weights.span);
    auto* levels = reinterpret_cast<std::byte*>(scratch.tile.data());
    SpanScales* scales = scratch.rounded_scales.data();
    const Weights rounded{levels, scales, &plan_.decoding->tables, weights.span, weights.depth};
    const bool coarse = round(weights, levels, scales);
    apply(plan_.fast->tile[span], rounded, 8, at, scratch);
    if (!coarse) return;
    FloatLine* left = floats();
    plan_.kernels->keep_leftovers(rounded, left);
    plan_.kernels->round_floats[span](
        {reinterpret_cast<const std::byte*>(left), nullptr, nullptr, weights.span, weights.depth},
        levels, scales);
    apply(plan_.fast->tile[span], rounded, 8, at, scratch);
  }

  // Fills a float tile for each of the task's, from row `input` of the matrix. Returns their depth.
  int64_t decode_turned(const Task& task, int64_t input, Scratch& scratch) const {
    static_assert(kTaskTiles * kLanes <= kFloatChunk);
    const int64_t column = task.first_tile * kLanes;
    const int64_t columns = round_up(task.tiles * kLanes, 64);
    const int64_t depth = std::min<int64_t>(kFloatChunk, geometry_.rows - input);
    for (int64_t row = 0; row < depth; row += kLanes) {
      const int64_t index = (input + row) / kLanes;
      reader_.decode(geometry_.panel(task.segment.matrix, index), column, columns, scratch,
                     scratch.tile);
      for (int64_t tile = 0; tile < task.tiles; ++tile) {
        plan_.kernels->transpose(scratch.tile[tile * kLanes].lanes.data(), kLanes,
                                 &scratch.float_tiles[tile][row]);
      }
    }
    return depth;
  }

  Panel panel(const Task& task, int64_t tile) const {
    return geometry_.panel(task.segment.matrix, task.first_tile + tile);
  }

  Rows rows(const Task& task, int64_t input) const {
    return x_.rows(task.segment.first_row, task.segment.rows, input);
  }

  const KernelPlan& plan_;
  const Activations& x_;
  const Geometry& geometry_;
  const PanelReader& reader_;
};

}  // namespace

void PackedProduct::cut(std::span<const Segment> segments, Schedule& schedule) const {
  const Geometry& geometry = reader_.geometry();
  const KernelPlan& plan = reader_.plan();
  if (plan.direction == Direction::kAcrossGroups) {
    // Turning a tile is dear, so more rows share it. That gains up to 7% on Skylake.
    schedule.cut(segments, geometry.columns, geometry.rows, 64 / kLanes, 2 * kTaskRows);
  } else {
    schedule.cut(segments, geometry.rows, geometry.columns,
                 plan.precision == Precision::kExact ? plan.kernels->float_tiles : 1);
  }
}

void PackedProduct::accumulate(const Activations& x, const Task& task, Scratch& scratch) const {
  const KernelPlan& plan = reader_.plan();
  const Pass pass(x, reader_);
  if (plan.direction == Direction::kAcrossGroups) {
    pass.transposed_tiles(task, scratch);
  } else if (plan.multiplies_packed(task.segment.rows)) {
    pass.packed(task, scratch);
  } else if (plan.rounds_weights()) {
    pass.rounded_tiles(task, scratch);
  } else if (plan.precision == Precision::kFast) {
    pass.fast_tiles(task, scratch);
  } else {
    pass.float_tiles(task, scratch);
  }
}

void multiply(const KernelPlan& plan, const Activations& x, const Packed& weight,
              std::span<const Segment> segments, const Output& out) {
  const PackedProduct product(plan, weight);
  Schedule schedule;
  product.cut(segments, schedule);
  parallel_for(schedule.size(), [&](int64_t index) {
    run_task(*plan.kernels, schedule[index], out,
             [&](const Task& task, Scratch& scratch) { product.accumulate(x, task, scratch); });
  });
}

void multiply_integers(const KernelPlan& plan, const Parts& x, const Packed& weight,
                       std::span<const Segment> segments, const Output& out) {
  const Activations integers = Activations::from_codes(x, plan.span, /*scaled=*/false);
  const PanelReader reader(weight, plan, PanelReader::Reading::kIntegers);
  const Geometry& geometry = reader.geometry();
  const Pass pass(integers, reader);
  const auto accumulate = [&](const Task& task, Scratch& scratch) {
    const Segment& segment = task.segment;
    if (plan.multiplies_packed(segment.rows)) {
      pass.packed(task, scratch);
    } else {
      pass.fast_tiles(task, scratch);
    }
    const float* row_scales = x.scales.data<float>() + segment.first_row;
    for (int64_t tile = 0; tile < task.tiles; ++tile) {
      const FloatLine scales =
          reader.first_scales(geometry.panel(segment.matrix, task.first_tile + tile));
      FloatLine* sums = task.sums(scratch, tile);
      for (int64_t row = 0; row < segment.rows; ++row) {
        const float row_scale = row_scales[row];
        for (int lane = 0; lane < kLanes; ++lane) {
          sums[row].lanes[lane] *= row_scale * scales.lanes[lane];
        }
      }
    }
  };
  run_product(*plan.kernels, segments, geometry.columns, 1, out, accumulate);
}

Activations prepare(const KernelPlan& plan, const Matrix& x) {
  return Activations::of(*plan.kernels, x, plan.form);
}

}  // namespace packmul::detail::cpu
