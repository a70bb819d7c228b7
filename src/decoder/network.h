// A checked model, with every product planned for one instruction set.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "decoder/attention.h"
#include "decoder/projection.h"
#include "decoder/rope.h"

namespace packmul::detail::lm {

class Normalizer {
 public:
  Normalizer(const cpu::Kernels& kernels, const Model& model, const Norm& norm);

  /// `out` may be `x`.
  void operator()(const float* x, float* out) const;

 private:
  const cpu::Kernels* kernels_;
  std::vector<float> gains_;
  std::vector<float> biases_;
  float epsilon_;
  bool centered_;
};

struct Block {
  Normalizer attention_norm;
  Projection qkv;
  std::optional<Normalizer> query_norm;
  std::optional<Normalizer> key_norm;
  /// Which of the network's rotations it uses.
  std::optional<int64_t> rotation;
  AttentionRules attention;
  Projection output;
  std::optional<Normalizer> attention_output_norm;
  Normalizer mlp_norm;
  std::optional<Projection> router;
  Projection up;
  Projection down;
  std::optional<Normalizer> mlp_output_norm;
};

struct Network {
  /// `checked` must outlive it.
  Network(const cpu::Kernels& for_kernels, const Model& checked);

  const cpu::Kernels& kernels;
  const Model& model;
  int64_t hidden;
  cpu::Gate gate;
  std::optional<EmbeddingAdapter> embedding_adapter;
  std::vector<Rotation> rotations;
  std::vector<Block> blocks;
  Normalizer final_norm;
  Projection head;
};

}  // namespace packmul::detail::lm
