// Instantiates every kernel for one instruction set.
#pragma once

#include "cpu/kernel/attention.h"
#include "cpu/kernel/convert.h"
#include "cpu/kernel/exact.h"
#include "cpu/kernel/fast.h"
#include "cpu/kernel/layers.h"
#include "cpu/kernel/plain.h"
#include "cpu/kernel/rounded.h"
#include "cpu/kernel/scales.h"

namespace packmul::detail::cpu {

template <class... Decoders>
struct DecoderList {};

/// In the order of `Decoder`.
template <class Isa, int SmallTableTop>
using AllDecoders =
    DecoderList<IntegerDecoder<Isa, 1>, IntegerDecoder<Isa, 2>, IntegerDecoder<Isa, 3>,
                IntegerDecoder<Isa, 4>, IntegerDecoder<Isa, 5>, IntegerDecoder<Isa, 6>,
                IntegerDecoder<Isa, 7>, IntegerDecoder<Isa, 8>, TableDecoder<Isa, SmallTableTop>,
                TableDecoder<Isa, kPairedTop>, MinifloatDecoder<Isa, 2, 3>,
                MinifloatDecoder<Isa, 3, 2>, MinifloatDecoder<Isa, 4, 3>,
                MinifloatDecoder<Isa, 5, 2>, LargeTableDecoder<Isa>>;

template <class Isa, class Decoder>
constexpr ExactKernels exact_kernels() {
  ExactKernels kernels{.expand = expand_floats<Isa, Decoder>};
  if constexpr (Isa::kMostPackedExactRows > 0) kernels.packed = multiply_exact_packed<Isa, Decoder>;
  return kernels;
}

template <class Isa, class Decoder>
constexpr std::array<Multiply*, kSpanChoices> for_each_span() {
  return {multiply_fast<Isa, Decoder, 16>, multiply_fast<Isa, Decoder, 32>,
          multiply_fast<Isa, Decoder, 64>};
}

template <class Isa, int Top>
constexpr FastKernels tile_kernels() {
  return {.tile = for_each_span<Isa, LevelTile<Isa, Isa::widest_top_like(Top)>>(),
          .paired = Top == kPairedTop,
          .level_bias = Isa::level_bias(Top)};
}

template <class Isa, class Decoder>
constexpr FastKernels fast_kernels() {
  FastKernels kernels;
  if constexpr (Decoder::kTop > 0) {
    kernels = tile_kernels<Isa, Decoder::kTop>();
    if constexpr (Isa::kMostPackedFastRows > 0) kernels.packed = for_each_span<Isa, Decoder>();
    kernels.expand = expand_levels<Isa, Decoder>;
    // Codes in several planes take longer to unpack, so it pays sooner to do that only once.
    kernels.most_packed_rows = Isa::kMostPackedFastRows / Decoder::kPlanes;
  } else if constexpr (requires { Decoder::kType; }) {
    kernels = tile_kernels<Isa, kPairedTop>();
    kernels.round = {round_minifloats<Isa, Decoder, 16>, round_minifloats<Isa, Decoder, 32>,
                     round_minifloats<Isa, Decoder, 64>};
  }
  return kernels;
}

template <class Isa>
constexpr ByDecoder<FastKernels> make_fast_kernels() {
  return []<class... D>(DecoderList<D...>) {
    return ByDecoder<FastKernels>{fast_kernels<Isa, D>()...};
  }(AllDecoders<Isa, kSmallTableTop>{});
}

// The two table decoders differ only in their levels, so here they are one.
template <class Isa>
constexpr ByDecoder<ExactKernels> make_exact_kernels() {
  return []<class... D>(DecoderList<D...>) {
    return ByDecoder<ExactKernels>{exact_kernels<Isa, D>()...};
  }(AllDecoders<Isa, kPairedTop>{});
}

template <class Isa>
constexpr Kernels make_kernels() {
  // Where a line is one vector, an activation would be loaded for every multiplication.
  constexpr int kFloatTiles = Isa::kParts == 1 ? 2 : 1;
  return {
      .isa = Isa::kName,
      .most_packed_exact_rows = Isa::kMostPackedExactRows,
      .exact = make_exact_kernels<Isa>(),
      .fast = make_fast_kernels<Isa>(),
      .multiply_floats = multiply_floats<Isa, 1>,
      .float_tiles = kFloatTiles,
      .multiply_float_tiles = multiply_floats<Isa, kFloatTiles>,
      .scale_expander = scale_expander<Isa>,
      .scale_across = scale_across<Isa>,
      .split_levels = split_levels<Isa>,
      .round_floats{round_floats<Isa, 16>, round_floats<Isa, 32>, round_floats<Isa, 64>},
      .keep_leftovers = keep_leftovers<Isa>,
      .raise_peaks = raise_peaks<Isa>,
      .round_to_bytes = round_to_bytes<Isa>,
      .transpose = transpose<Isa>,
      .widen = widen<Isa>,
      .narrow = narrow<Isa>,
      .round{round_activations<Isa, 16, false>, round_activations<Isa, 16, true>,
             round_activations<Isa, 32, false>, round_activations<Isa, 32, true>,
             round_activations<Isa, 64, false>, round_activations<Isa, 64, true>},
      .multiply_plain = multiply_plain<Isa>,
      .layers{.add = add<Isa>,
              .normalize = normalize<Isa>,
              .rotate = rotate<Isa>,
              .activate = activate<Isa>,
              .soft_cap = soft_cap<Isa>,
              .greatest = greatest<Isa>,
              .exponentiate = exponentiate<Isa>,
              .attend = attend<Isa>,
              .merge = merge<Isa>},
  };
}

}  // namespace packmul::detail::cpu
