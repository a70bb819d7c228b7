#pragma once

#include <cstdint>
#include <span>

#include "cpu/layer_kernels.h"
#include "decoder/weights.h"
#include "packmul/decoder.h"

namespace packmul::detail::lm {

/// Like `sample`, for checked arguments, and with `logits` as working memory.
int32_t choose_token(const cpu::LayerKernels& kernels, std::span<float> logits,
                     std::span<const int32_t> history, const Sampling& sampling);

}  // namespace packmul::detail::lm
