#include "decoder/step.h"

#include <algorithm>

namespace packmul::detail::lm {
namespace {

template <class Body>
void for_each_row(int64_t rows, const Body& body) {
  constexpr int64_t kTasksPerThread = 4;
  const int64_t step = ceil_div(rows, kTasksPerThread * thread_count());
  parallel_for(ceil_div(rows, step), [&](int64_t task) {
    for (int64_t row = task * step; row < std::min(rows, (task + 1) * step); ++row) body(row);
  });
}

}  // namespace

void Step::run(std::span<const Request> requests, float* logits) {
  const auto uncached = [](const Request& request) {
    return request.end - request.sequence->cached();
  };
  int64_t left = 0;
  for (const Request& request : requests) left += uncached(request);
  for (auto next = requests.begin(); left > 0;) {
    // Even passes, since a short last one would read all the weights for a few rows.
    const int64_t rows = ceil_div(left, ceil_div(left, kPassRows));
    left -= rows;
    stretches_.clear();
    wanted_.clear();
    for (int64_t row = 0; row < rows;) {
      Sequence* sequence = next->sequence;
      const int64_t first = sequence->cached();
      const int64_t count = std::min(uncached(*next), rows - row);
      const int64_t unwanted = std::max<int64_t>(next->end - next->outputs - first, 0);
      stretches_.push_back({sequence, first, row, count});
      if (unwanted < count) {
        wanted_.push_back({sequence, first + unwanted, row + unwanted, count - unwanted});
      }
      row += count;
      if (count == uncached(*next)) ++next;
    }
    logits += pass(logits) * network_.head.outputs();
    for (const Stretch& stretch : stretches_) stretch.sequence->mark_cached(stretch.count);
  }
}

template <class Update>
void Step::prepare(const Normalizer& norm, const Projection& next, const Update& update) {
  next.begin(rows_, operands_);
  for_each_row(rows_, [&](int64_t row) {
    update(row);
    norm(hidden_[row], normalized_[row]);
    next.set_row(row, normalized_[row], operands_);
  });
}

// Returns how many rows of logits it wrote.
int64_t Step::pass(float* logits) {
  places_.clear();
  for (const Stretch& stretch : stretches_) {
    for (int64_t i = 0; i < stretch.count; ++i) {
      places_.push_back({stretch.sequence, stretch.position + i});
    }
  }
  rows_ = std::ssize(places_);
  hidden_.reserve(rows_, network_.hidden);
  normalized_.reserve(rows_, network_.hidden);
  angles_.reserve(rows_, std::ssize(network_.rotations) * network_.model.head_size);

  const Block* previous = nullptr;
  for (const Block& block : network_.blocks) {
    prepare(block.attention_norm, block.qkv,
            [&](int64_t row) { previous != nullptr ? add_mlp(*previous, row) : embed(row); });
    fill_cache(block);
    // Past the last layer's keys and values, nothing reads a row that needs no logits.
    const bool last = &block == &network_.blocks.back();
    if (last && wanted_.empty()) return 0;
    if (last) keep_wanted_rows();
    attend(block, last ? wanted_ : stretches_);
    feed_forward(block);
    previous = &block;
  }

  const Projection& head = network_.head;
  prepare(network_.final_norm, head, [&](int64_t row) { add_mlp(network_.blocks.back(), row); });
  head.run(rows_, operands_, logits);
  if (const float cap = network_.model.logit_cap; cap != 0) {
    for_each_row(rows_, [&](int64_t row) {
      kernels().layers.soft_cap(cap, head.outputs(), logits + row * head.outputs());
    });
  }
  return rows_;
}

void Step::embed(int64_t row) {
  const Model& model = network_.model;
  const auto [sequence, position] = places_[row];
  if (model.positions) {
    read_row(*model.positions, position, hidden_[row]);
  } else {
    std::fill_n(hidden_[row], network_.hidden, 0.0F);
  }
  read_row(model.embedding, sequence->tokens()[position], normalized_[row]);
  if (const auto& adapter = network_.embedding_adapter) {
    adapter->add_for_token(sequence->tokens()[position], normalized_[row]);
  }
  kernels().layers.add(normalized_[row], model.embedding_scale, network_.hidden, hidden_[row]);
  for (int64_t i = 0; i < std::ssize(network_.rotations); ++i) {
    network_.rotations[i].angles(position, sequence->is_long(), angles_[row] + i * model.head_size);
  }
}

void Step::fill_cache(const Block& block) {
  const Model& model = network_.model;
  const int64_t size = model.head_size;
  block.qkv.run(rows_, operands_, wide_.reserve(rows_, block.qkv.outputs()));
  for_each_row(rows_, [&](int64_t row) {
    for (int64_t head = 0; head < model.heads + model.kv_heads; ++head) {
      float* x = wide_[row] + head * size;
      const bool is_key = head >= model.heads;
      if (const auto& norm = is_key ? block.key_norm : block.query_norm) (*norm)(x, x);
      if (block.rotation) {
        const int64_t pairs = network_.rotations[*block.rotation].pairs();
        const float* cosines = angles_[row] + *block.rotation * size;
        kernels().layers.rotate(cosines, cosines + pairs, pairs, x);
      }
      if (is_key) {
        places_[row].sequence->write(kernels(), block.attention.layer, head - model.heads,
                                     places_[row].position, x, x + model.kv_heads * size);
      }
    }
  });
}

void Step::keep_wanted_rows() {
  rows_ = 0;
  for (const Stretch& stretch : wanted_) {
    if (stretch.row != rows_) {
      std::copy(hidden_[stretch.row], hidden_[stretch.row + stretch.count], hidden_[rows_]);
    }
    rows_ += stretch.count;
  }
}

void Step::attend(const Block& block, std::span<const Stretch> stretches) {
  attention_.run(kernels(), block.attention, stretches, wide_[0], block.qkv.outputs());
  block.output.begin(rows_, operands_);
  for_each_row(rows_,
               [&](int64_t row) { block.output.set_row(row, attention_.finish(row), operands_); });
  block.output.run(rows_, operands_, updates_.reserve(rows_, network_.hidden));
}

void Step::feed_forward(const Block& block) {
  prepare(block.mlp_norm, block.router ? *block.router : block.up,
          [&](int64_t row) { add_attention(block, row); });
  if (block.router) route(block, *block.router);
  const cpu::Segment whole{0, rows_, 0};
  const auto segments = block.router ? routing_.segments() : std::span(&whole, 1);
  const int64_t slots = block.router ? routing_.slots() : rows_;

  block.up.run(segments, operands_, wide_.reserve(slots, block.up.outputs()));
  const int64_t inner = block.down.inputs();
  const Gating gating = network_.model.gating;
  block.down.begin(slots, operands_);
  for_each_row(slots, [&](int64_t slot) {
    float* gates = wide_[slot];
    const float* ups = gates + (gating == Gating::kHalves ? inner : 1);
    kernels().layers.activate(network_.gate, gates, gating == Gating::kNone ? nullptr : ups, inner,
                              gates);
    block.down.set_row(slot, gates, operands_);
  });
  block.down.run(segments, operands_, updates_.reserve(slots, network_.hidden));
}

// Gives each normalized row to `up` once for each expert that it chooses.
void Step::route(const Block& block, const Projection& router) {
  router.run(rows_, operands_, wide_.reserve(rows_, router.outputs()));
  routing_.begin(rows_, router.outputs(), network_.model.active_experts);
  for_each_row(rows_, [&](int64_t row) {
    routing_.choose(kernels().layers, row, wide_[row], network_.model.normalize_routing);
  });
  routing_.assign_slots();
  block.up.begin(routing_.slots(), operands_);
  for_each_row(rows_, [&](int64_t row) {
    const auto choices = routing_.choices(row);
    block.up.set_row(choices[0].slot, normalized_[row], operands_);
    for (const auto& choice : choices.subspan(1)) {
      block.up.copy_row(choices[0].slot, choice.slot, operands_);
    }
  });
}

void Step::add_attention(const Block& block, int64_t row) {
  if (const auto& norm = block.attention_output_norm) (*norm)(updates_[row], updates_[row]);
  kernels().layers.add(updates_[row], 1, network_.hidden, hidden_[row]);
}

void Step::add_mlp(const Block& block, int64_t row) {
  float* update = block.router ? normalized_[row] : updates_[row];
  if (block.router) {
    std::fill_n(update, network_.hidden, 0.0F);
    for (const auto& choice : routing_.choices(row)) {
      kernels().layers.add(updates_[choice.slot], choice.weight, network_.hidden, update);
    }
  }
  if (const auto& norm = block.mlp_output_norm) (*norm)(update, update);
  kernels().layers.add(update, 1, network_.hidden, hidden_[row]);
}

}  // namespace packmul::detail::lm
