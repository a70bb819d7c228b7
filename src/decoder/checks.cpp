#include "decoder/checks.h"

#include <cmath>
#include <limits>
#include <string>

#include "base/check.h"

namespace packmul::detail::lm {
namespace {

constexpr std::string_view kOp = "decoder";
constexpr int64_t kLargestCount = std::numeric_limits<int32_t>::max();

void check_count(std::string_view what, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) {
    fail(kOp, what, " must be from ", least, " to ", most, ", not ", value);
  }
}

void check_positive(std::string_view what, double value) {
  if (!std::isfinite(value) || value <= 0) fail(kOp, what, " must be positive, not ", value);
}

void check_not_negative(std::string_view what, double value) {
  if (!std::isfinite(value) || value < 0) fail(kOp, what, " must be 0 or more, not ", value);
}

void check_share(std::string_view what, double value) {
  if (std::isnan(value) || value < 0 || value > 1) {
    fail(kOp, what, " must be from 0 to 1, not ", value);
  }
}

void check_vector(const std::string& what, const ArrayView& array, const Shape& shape) {
  check_float(kOp, what, array.dtype);
  check_shape(kOp, what, array.shape, shape);
}

void check_norm(const std::string& what, const std::optional<Norm>& norm, int64_t count) {
  if (!norm) return;
  check_vector(what, norm->weight, {count});
  if (norm->bias) check_vector(what + "'s bias", *norm->bias, {count});
}

const Shape& check_weight(const std::string& what, const Weight& weight, size_t axes) {
  const Shape& shape = shape_of(weight);
  if (shape.size() != axes || element_count(shape) == 0) {
    fail(kOp, what, " must have ", axes, " axes, none of them empty, but has shape ", shape);
  }
  if (const auto* floats = std::get_if<ArrayView>(&weight)) {
    check_float(kOp, what, floats->dtype);
  } else if (axes == 3 && std::get<QuantizedTensor>(weight).axis() == 0) {
    fail(kOp, what, " has groups that run across its experts");
  }
  return shape;
}

void check_adapter(const std::string& what, const std::optional<Adapter>& adapter, int64_t experts,
                   int64_t inputs, int64_t outputs) {
  if (!adapter) return;
  const auto stacked = [&](int64_t rows, int64_t columns) {
    return experts > 0 ? Shape{experts, rows, columns} : Shape{rows, columns};
  };
  const Weight up = adapter->up;
  const int64_t rank = check_weight(what, up, experts > 0 ? 3 : 2).back();
  check_vector(what + "'s down", adapter->down, stacked(rank, inputs));
  check_vector(what + "'s up", adapter->up, stacked(outputs, rank));
  if (!std::isfinite(adapter->scale)) fail(kOp, what, " has a scale of ", adapter->scale);
}

// `experts` is 0 for a plain layer. Returns the number of outputs.
int64_t check_linears(const std::string& what, std::span<const Linear> linears, int64_t experts,
                      int64_t inputs, std::optional<int64_t> outputs) {
  if (linears.empty()) fail(kOp, what, " has no weight");
  for (const Linear& linear : linears) {
    const Shape& shape = check_weight(what, linear.weight, experts > 0 ? 3 : 2);
    if (inputs_of(linear) != inputs) {
      fail(kOp, what, " has ", inputs_of(linear), " inputs, but must have ", inputs);
    }
    if (experts > 0 && shape[0] != experts) {
      fail(kOp, what, " has ", shape[0], " experts, but the router has ", experts);
    }
    const int64_t own = outputs_of(linear);
    if (linear.bias) {
      check_vector(what + "'s bias", *linear.bias, experts > 0 ? Shape{experts, own} : Shape{own});
    }
    check_adapter(what + "'s adapter", linear.adapter, experts, inputs, own);
  }
  if (outputs && outputs_of(linears) != *outputs) {
    fail(kOp, what, " has ", outputs_of(linears), " outputs, but must have ", *outputs);
  }
  return outputs_of(linears);
}

void check_rope(const Rope& rope, int64_t head_size) {
  check_count("RoPE's dimensions", rope.dimensions, 2, head_size);
  if (rope.dimensions % 2 != 0) fail(kOp, "RoPE's dimensions must be even, not ", rope.dimensions);
  check_positive("RoPE's theta, less 1,", rope.theta - 1);
  check_positive("RoPE's factor", rope.factor);
  check_positive("RoPE's attention_factor", rope.attention_factor.value_or(1));
  if (rope.scaling == RopeScaling::kNone || rope.scaling == RopeScaling::kLinear) return;
  check_count("RoPE's original context", rope.original_context, 2, kLargestCount);
  check_positive("RoPE's low_freq_factor", rope.low_freq_factor);
  check_not_negative("RoPE's high_freq_factor, less the low,",
                     rope.high_freq_factor - rope.low_freq_factor);
  check_positive("RoPE's beta_fast", rope.beta_fast);
  check_positive("RoPE's beta_slow", rope.beta_slow);
  check_not_negative("RoPE's mscale", rope.mscale);
  check_not_negative("RoPE's mscale_all_dim", rope.mscale_all_dim);
  if (rope.scaling != RopeScaling::kLongRope) return;
  for (const auto* factors : {&rope.short_factor, &rope.long_factor}) {
    const std::string_view what = factors == &rope.long_factor ? "long_factor" : "short_factor";
    check_shape(kOp, what, {std::ssize(*factors)}, {rope.dimensions / 2});
    for (const double factor : *factors) check_positive(what, factor);
  }
}

void check_layer(const Model& model, const Layer& layer, const std::string& name, int64_t hidden) {
  const int64_t queries = model.heads * model.head_size;
  check_norm(name + "attention norm", layer.attention_norm, hidden);
  check_linears(name + "qkv", layer.qkv, 0, hidden, queries + 2 * model.kv_heads * model.head_size);
  check_norm(name + "query norm", layer.query_norm, model.head_size);
  check_norm(name + "key norm", layer.key_norm, model.head_size);
  if (layer.rope) check_rope(*layer.rope, model.head_size);
  check_positive(name + "attention scale", layer.attention_scale.value_or(1));
  check_count(name + "window", layer.window, 0, kLargestCount);
  if (layer.sinks) check_vector(name + "sinks", *layer.sinks, {model.heads});
  check_linears(name + "attention output", {&layer.output, 1}, 0, queries, hidden);
  check_norm(name + "attention output norm", layer.attention_output_norm, hidden);

  check_norm(name + "MLP norm", layer.mlp_norm, hidden);
  int64_t experts = 0;
  if (layer.router) {
    experts = check_linears(name + "router", {&*layer.router, 1}, 0, hidden, std::nullopt);
    check_count("the number of active experts", model.active_experts, 1, experts);
  }
  const int64_t up = check_linears(name + "up", layer.up, experts, hidden, std::nullopt);
  const bool gated = model.gating != Gating::kNone;
  if (gated && up % 2 != 0) fail(kOp, name, "up is gated, but has ", up, " outputs");
  check_linears(name + "down", {&layer.down, 1}, experts, gated ? up / 2 : up, hidden);
  check_norm(name + "MLP output norm", layer.mlp_output_norm, hidden);
}

}  // namespace

void check_model(const Model& model) {
  const Shape& table = check_weight("the embedding", model.embedding, 2);
  const int64_t hidden = table[1];
  check_count("the vocabulary", table[0], 1, kLargestCount);
  check_adapter("the embedding's adapter", model.embedding_adapter, 0, table[0], hidden);
  check_count("the context", model.context, 1, kLargestCount);
  if (model.positions) {
    const Shape& shape = check_weight("the table of positions", *model.positions, 2);
    check_shape(kOp, "the table of positions", shape, {std::max(shape[0], model.context), hidden});
  }
  check_count("the number of layers", std::ssize(model.layers), 1, kLargestCount);
  check_count("the number of heads", model.heads, 1, kLargestCount);
  check_count("the number of key-value heads", model.kv_heads, 1, model.heads);
  if (model.heads % model.kv_heads != 0) {
    fail(kOp, model.heads, " heads can't share ", model.kv_heads, " key-value heads evenly");
  }
  check_count("the size of a head", model.head_size, 1, kLargestHead);
  check_positive("the embedding's scale", model.embedding_scale);
  check_not_negative("the cap on attention", model.attention_cap);
  check_not_negative("the cap on logits", model.logit_cap);
  check_not_negative("the norms' epsilon", model.norm_epsilon);
  check_positive("SiLU's sharpness", model.silu_sharpness);
  check_positive("the limit on gates", std::min(model.gate_limit, 1.0F));
  for (size_t i = 0; i < model.layers.size(); ++i) {
    check_layer(model, model.layers[i], concat("layer ", i, "'s "), hidden);
  }
  check_norm("the final norm", model.final_norm, hidden);
  check_linears("the head", {&model.head, 1}, 0, hidden, table[0]);
}

void check_sampling(const Sampling& sampling) {
  check_positive("repetition_penalty", sampling.repetition_penalty);
  check_not_negative("temperature", sampling.temperature);
  if (sampling.top_k < 0) fail(kOp, "top_k must be 0 or more, not ", sampling.top_k);
  check_share("top_p", sampling.top_p);
  check_share("min_p", sampling.min_p);
}

void check_tokens(std::span<const int32_t> tokens, int64_t vocabulary) {
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] < 0 || tokens[i] >= vocabulary) {
      fail(kOp, "token ids must be from 0 to ", vocabulary - 1, ", but index ", i, " has ",
           tokens[i]);
    }
  }
}

}  // namespace packmul::detail::lm
