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
    static_assert(kTaskTiles * kLanes <= kFloatChunk);
    const int64_t column = task.first_tile * kLanes;
    const int64_t columns = round_up(task.tiles * kLanes, 64);
    for (int64_t input = 0; input < geometry_.rows; input += kFloatChunk) {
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
      multiply_tiles(*plan_.kernels, scratch.float_tiles.data(), task.tiles, depth,
                     rows(task, input), task.sums(scratch, 0));
    }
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
  void for_each_chunk(const Task& task, int64_t chunk, int width, Scratch& scratch,
                      const Visit& visit) const {
    constexpr int64_t kCachedBytes = 256 << 10;  // half of Zen 3's second level
    const bool few = task.segment.rows * rows(task, 0).stride <= kCachedBytes;
    const int64_t together = few ? width : task.tiles;
    std::vector<Patch>& patches = scratch.patches;
    x_.find_patches(task.segment.first_row, task.segment.rows, patches);
    for (int64_t first = 0; first < task.tiles; first += together) {
      auto end = patches.begin();
      for (int64_t input = 0; input < geometry_.columns; input += chunk) {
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
  if (reader_.plan().direction == Direction::kAcrossGroups) {
    schedule.cut(segments, geometry.columns, geometry.rows, 64 / kLanes);
  } else {
    const KernelPlan& plan = reader_.plan();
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
  return Activations::of(*plan.kernels, x, plan.activation_span());
}

}  // namespace packmul::detail::cpu
