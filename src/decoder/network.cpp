#include "decoder/network.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace packmul::detail::lm {
namespace {

cpu::Gate gate_of(const Model& model) {
  // In the order of `Activation`.
  constexpr std::array kCurves{cpu::Curve::kSilu, cpu::Curve::kGelu, cpu::Curve::kGeluTanh,
                               cpu::Curve::kRelu};
  return {.curve = kCurves.at(static_cast<size_t>(model.activation)),
          .sharpness = model.silu_sharpness,
          .limit = model.gate_limit,
          .up_offset = model.up_offset,
          .stride = model.gating == Gating::kAlternating ? 2 : 1};
}

}  // namespace

Normalizer::Normalizer(const cpu::Kernels& kernels, const Model& model, const Norm& norm)
    : kernels_(&kernels),
      gains_(floats_of(norm.weight)),
      biases_(floats_of(norm.bias)),
      epsilon_(model.norm_epsilon),
      centered_(model.norm == NormKind::kLayer) {
  if (model.norm == NormKind::kRmsPlusOne) {
    for (float& gain : gains_) gain += 1;
  }
}

void Normalizer::operator()(const float* x, float* out) const {
  const float* biases = biases_.empty() ? nullptr : biases_.data();
  kernels_->layers.normalize(x, {gains_.data(), biases, std::ssize(gains_), epsilon_, centered_},
                             out);
}

Network::Network(const cpu::Kernels& for_kernels, const Model& checked)
    : kernels(for_kernels),
      model(checked),
      hidden(shape_of(model.embedding)[1]),
      gate(gate_of(model)),
      final_norm(kernels, model, model.final_norm),
      head(kernels, {&model.head, 1}, model.precision) {
  if (model.embedding_adapter) embedding_adapter.emplace(kernels, *model.embedding_adapter);
  const auto if_present = [&](const std::optional<Norm>& norm) {
    return norm ? std::optional(Normalizer(kernels, model, *norm)) : std::nullopt;
  };
  std::vector<Rope> ropes;
  const auto rotation_of = [&](const std::optional<Rope>& rope) -> std::optional<int64_t> {
    if (!rope) return std::nullopt;
    const int64_t index = std::find(ropes.begin(), ropes.end(), *rope) - ropes.begin();
    if (index == std::ssize(ropes)) rotations.emplace_back(ropes.emplace_back(*rope));
    return index;
  };
  const auto usual_scale = static_cast<float>(1 / std::sqrt(model.head_size));
  for (const Layer& layer : model.layers) {
    blocks.push_back({
        .attention_norm{kernels, model, layer.attention_norm},
        .qkv{kernels, layer.qkv, model.precision},
        .query_norm = if_present(layer.query_norm),
        .key_norm = if_present(layer.key_norm),
        .rotation = rotation_of(layer.rope),
        .attention{.layer = std::ssize(blocks),
                   .heads = model.heads,
                   .scale = layer.attention_scale.value_or(usual_scale),
                   .cap = model.attention_cap,
                   .window = layer.window,
                   .sinks = floats_of(layer.sinks)},
        .output{kernels, {&layer.output, 1}, model.precision},
        .attention_output_norm = if_present(layer.attention_output_norm),
        .mlp_norm{kernels, model, layer.mlp_norm},
        // A router's small errors would change which experts run.
        .router = layer.router
                      ? std::optional(Projection(kernels, {&*layer.router, 1}, Precision::kExact))
                      : std::nullopt,
        .up{kernels, layer.up, model.precision},
        .down{kernels, {&layer.down, 1}, model.precision},
        .mlp_output_norm = if_present(layer.mlp_output_norm),
    });
  }
}

}  // namespace packmul::detail::lm
