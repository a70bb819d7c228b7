#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/layer_kernels.h"
#include "decoder/weights.h"
#include "packmul/decoder.h"

namespace packmul::detail::lm {

/// Like `sample`, for checked arguments, and with `logits` as working memory.
int32_t choose_token(const cpu::LayerKernels& kernels, std::span<float> logits,
                     std::span<const int32_t> history, const Sampling& sampling);

/// By the logits as the model gave them, before any penalty or temperature.
struct Scored {
  int32_t token;
  float log_probability;
};

/// Also puts that token in `scores`, and then the likeliest `alternatives` in order.
int32_t choose_and_score(const cpu::LayerKernels& kernels, std::span<float> logits,
                         std::span<const int32_t> history, const Sampling& sampling,
                         int64_t alternatives, std::vector<Scored>& scores);

}  // namespace packmul::detail::lm
