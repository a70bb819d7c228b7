// A language model as data, for `Decoder`. Every architecture that it runs is some filling of these
// structs. Floats are float32, float16 or bfloat16.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "packmul/array.h"
#include "packmul/ops.h"
#include "packmul/tensor.h"

namespace packmul::lm {

/// Matrices are never copied: they are read where they lie.
using Weight = std::variant<ArrayView, QuantizedTensor>;

/// LoRA: adds `scale * x @ down.T @ up.T`, in float32, to a product with `x`.
struct Adapter {
  ArrayView down;  ///< [rank, inputs]
  ArrayView up;    ///< [outputs, rank]
  float scale = 1;
};

/// `x @ weight.T + bias`. For experts, every array has one more axis in front.
struct Linear {
  Weight weight;
  std::optional<ArrayView> bias = std::nullopt;
  /// The weight is [inputs, outputs] instead.
  bool transposed = false;
  std::optional<Adapter> adapter = std::nullopt;
};

struct Norm {
  ArrayView weight;
  std::optional<ArrayView> bias = std::nullopt;
};

enum class NormKind : uint8_t {
  kRms,
  kRmsPlusOne,  ///< Gemma's, which multiplies by `1 + weight`.
  kLayer,
};

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kRelu };

/// How the outputs of a layer's `up` are read.
enum class Gating : uint8_t {
  kNone,         ///< `activation(up)`.
  kHalves,       ///< `activation(first half) * second half`.
  kAlternating,  ///< `activation(even) * odd`.
};

enum class RopeScaling : uint8_t { kNone, kLinear, kLlama3, kYarn, kLongRope };

/// Rotary positions, with the meanings that Transformers gives these names.
struct Rope {
  /// The leading dimensions of a head that turn. Each of their first half pairs with the second.
  int64_t dimensions = 0;
  double theta = 10000;
  RopeScaling scaling = RopeScaling::kNone;
  double factor = 1;
  int64_t original_context = 0;
  std::optional<double> attention_factor = std::nullopt;

  // For kLlama3.
  double low_freq_factor = 1;
  double high_freq_factor = 4;

  // For kYarn.
  double beta_fast = 32;
  double beta_slow = 1;
  double mscale = 1;
  double mscale_all_dim = 0;
  bool truncate = true;

  // For kLongRope. A sequence takes the long ones throughout once it is past `original_context`,
  // so the step that crosses it reads the sequence again.
  std::vector<double> short_factor = {};
  std::vector<double> long_factor = {};

  bool operator==(const Rope&) const = default;
};

/// `x += attention(norm(x))`, and then `x += down(activation(up(norm(x))))`.
struct Layer {
  Norm attention_norm;
  /// Side by side, their outputs are the queries, the keys and the values.
  std::vector<Linear> qkv;
  std::optional<Norm> query_norm;  ///< Over each head, as is the next.
  std::optional<Norm> key_norm;
  std::optional<Rope> rope;
  /// Multiplies the scores. By default, one over the root of the head's size.
  std::optional<float> attention_scale;
  /// How many positions a query sees, its own among them. 0 is all.
  int64_t window = 0;
  /// For each head, a score that takes weight and gives no value.
  std::optional<ArrayView> sinks;
  Linear output;
  std::optional<Norm> attention_output_norm;

  Norm mlp_norm;
  /// With a router, `up` and `down` are stacks of experts.
  std::optional<Linear> router;
  /// Their outputs too are taken side by side.
  std::vector<Linear> up;
  Linear down;
  std::optional<Norm> mlp_output_norm;
};

struct Model {
  Weight embedding;  ///< [vocabulary, hidden]
  float embedding_scale = 1;
  std::optional<Weight> positions;  ///< [context or more, hidden], added to the embedding.
  std::vector<Layer> layers;
  Norm final_norm;
  Linear head;

  /// The most tokens in a sequence.
  int64_t context = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;  ///< At most 512.
  /// Scores and logits become `cap * tanh(x / cap)`. 0 is no cap.
  float attention_cap = 0;
  float logit_cap = 0;

  NormKind norm = NormKind::kRms;
  float norm_epsilon = 1e-6F;

  Activation activation = Activation::kSilu;
  Gating gating = Gating::kHalves;
  /// SiLU is `x * sigmoid(silu_sharpness * x)`.
  float silu_sharpness = 1;
  /// Gates are clamped from above to this, and what they multiply on both sides.
  float gate_limit = std::numeric_limits<float>::infinity();
  /// Added to what a gate multiplies, after that.
  float up_offset = 0;

  int64_t active_experts = 0;
  /// Whether the router's softmax is over the chosen experts, rather than over all.
  bool normalize_routing = true;

  /// `kFast` rounds the inputs of packed products, and holds the cache in float16.
  Precision precision = Precision::kFast;

  /// Its inputs are the tokens, one-hot. It is added before `embedding_scale` applies.
  std::optional<Adapter> embedding_adapter = std::nullopt;
};

}  // namespace packmul::lm
