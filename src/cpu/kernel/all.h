// Instantiates every kernel for one instruction set.
#pragma once

#include "cpu/kernel/convert.h"
#include "cpu/kernel/exact.h"
#include "cpu/kernel/fast.h"

namespace packmul::detail::cpu {

template <class Isa, class Decoder>
constexpr std::array<Multiply*, kSpanChoices> fast_kernels() {
  return {multiply_fast<Isa, Decoder, 16>, multiply_fast<Isa, Decoder, 32>,
          multiply_fast<Isa, Decoder, 64>};
}

/// Decoders that agree on `exact` can share those kernels, through `ExactDecoder`.
template <class Isa, class Decoder, class ExactDecoder = Decoder>
constexpr DecoderKernels decoder_kernels() {
  DecoderKernels kernels{.expand_floats = expand_floats<Isa, ExactDecoder>};
  if constexpr (Isa::kMostPackedExactRows > 0) {
    kernels.exact_packed = multiply_exact_packed<Isa, ExactDecoder>;
  }
  if constexpr (Decoder::kTop > 0) {
    if constexpr (Isa::kMostPackedFastRows > 0) kernels.fast_packed = fast_kernels<Isa, Decoder>();
    kernels.fast_tile = fast_kernels<Isa, LevelTile<Isa, Isa::widest_top_like(Decoder::kTop)>>();
    kernels.expand_levels = expand_levels<Isa, Decoder>;
    kernels.level_bias = Isa::level_bias(Decoder::kTop);
  }
  return kernels;
}

template <class Isa>
constexpr Kernels make_kernels() {
  return {
      .isa = Isa::kName,
      .most_packed_fast_rows = Isa::kMostPackedFastRows,
      .most_packed_exact_rows = Isa::kMostPackedExactRows,
      // In the order of `Decoder`.
      .decoders{
          decoder_kernels<Isa, IntegerDecoder<Isa, 1>>(),
          decoder_kernels<Isa, IntegerDecoder<Isa, 2>>(),
          decoder_kernels<Isa, IntegerDecoder<Isa, 3>>(),
          decoder_kernels<Isa, IntegerDecoder<Isa, 4>>(),
          decoder_kernels<Isa, IntegerDecoder<Isa, 5>>(),
          decoder_kernels<Isa, IntegerDecoder<Isa, 6>>(),
          decoder_kernels<Isa, IntegerDecoder<Isa, 7>>(),
          decoder_kernels<Isa, IntegerDecoder<Isa, 8>>(),
          decoder_kernels<Isa, TableDecoder<Isa, kSmallTableTop>, TableDecoder<Isa, 255>>(),
          decoder_kernels<Isa, TableDecoder<Isa, 255>>(),
          decoder_kernels<Isa, MinifloatDecoder<Isa, 2, 3>>(),
          decoder_kernels<Isa, MinifloatDecoder<Isa, 3, 2>>(),
          decoder_kernels<Isa, MinifloatDecoder<Isa, 4, 3>>(),
          decoder_kernels<Isa, MinifloatDecoder<Isa, 5, 2>>(),
          decoder_kernels<Isa, LargeTableDecoder<Isa>>(),
      },
      .multiply_floats = multiply_floats<Isa>,
      .expand_scales = expand_scales<Isa>,
      .scale_across = scale_across<Isa>,
      .split_levels = split_levels<Isa>,
      .transpose = transpose<Isa>,
      .widen = widen<Isa>,
      .narrow = narrow<Isa>,
      .round{round_activations<Isa, 16>, round_activations<Isa, 32>, round_activations<Isa, 64>},
  };
}

}  // namespace packmul::detail::cpu
