// Arm's i8mm, which changes only the `fast` kernels for many rows. `smmla` multiplies two rows by
// two outputs over eight inputs, twice the work of a dot product. Its integer sums are exact, and
// the float step is the usual one, so results have the same bits as neon.cpp's.
#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/isa/target.h"

#if defined(__clang__)
PACKMUL_BEGIN_TARGET("i8mm")
#elif defined(__ARM_FEATURE_DOTPROD)
PACKMUL_BEGIN_TARGET("+i8mm")
#else
PACKMUL_BEGIN_TARGET("arch=armv8.2-a+i8mm")
#endif

#include "cpu/kernel/fast.h"

namespace packmul::detail::cpu {
namespace {

struct I8mm : Vectors<16> {
  PACKMUL_INLINE static F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
};

// From the count of registers and instructions; not timed.
constexpr int kTileRows = 4;
constexpr int kLeastRows = 8;

constexpr int kEight = 2 * kQuad;
constexpr int kOutputPairs = kLanes / 2;

/// Eight inputs of each pair of outputs.
using Eights = std::array<int8x16_t, kOutputPairs>;

PACKMUL_INLINE Eights join_quads(const std::byte* lines) {
  Eights joined;
  PACKMUL_UNROLLED for (int part = 0; part < I8mm::kParts; ++part) {
    const auto first = load_vector<int32x4_t>(lines, part);
    const auto second = load_vector<int32x4_t>(lines + kLineBytes, part);
    joined[2 * part] = vreinterpretq_s8_s32(vzip1q_s32(first, second));
    joined[2 * part + 1] = vreinterpretq_s8_s32(vzip2q_s32(first, second));
  }
  return joined;
}

/// The first or the second halves of two vectors.
PACKMUL_INLINE int64x2_t halves(int which, int64x2_t a, int64x2_t b) {
  return which == 0 ? vzip1q_s64(a, b) : vzip2q_s64(a, b);
}

template <int Span>
PACKMUL_INLINE void add_span(const Eights* levels, const SpanScales& scales, const std::byte* x,
                             int64_t stride, FloatLine* lines) {
  int32x4_t squares[kTileRows / 2][kOutputPairs]{};
  PACKMUL_UNROLLED for (int step = 0; step < Span / kEight; ++step) {
    PACKMUL_UNROLLED for (int pair = 0; pair < kTileRows / 2; ++pair) {
      const std::byte* values = x + 2 * pair * stride + sizeof(SpanHeader);
      const int8x16_t two_rows =
          vreinterpretq_s8_s64(halves(step % 2, load_vector<int64x2_t>(values, step / 2),
                                      load_vector<int64x2_t>(values + stride, step / 2)));
      PACKMUL_UNROLLED for (int i = 0; i < kOutputPairs; ++i) {
        squares[pair][i] = vmmlaq_s32(squares[pair][i], two_rows, levels[step][i]);
      }
    }
  }
  PACKMUL_UNROLLED for (int row = 0; row < kTileRows; ++row) {
    const auto header = load<SpanHeader>(x + row * stride);
    PACKMUL_UNROLLED for (int part = 0; part < I8mm::kParts; ++part) {
      const int32x4_t* own = &squares[row / 2][2 * part];
      const int64x2_t dots =
          halves(row % 2, vreinterpretq_s64_s32(own[0]), vreinterpretq_s64_s32(own[1]));
      auto sum = load_vector<I8mm::F32>(lines + row, part);
      add_scaled<I8mm>(vreinterpretq_s32_s64(dots), scales, part, header, sum);
      store_vector(lines + row, part, sum);
    }
  }
}

template <int Span>
void multiply_tiles(const Weights& weights, const Rows& x, FloatLine* lines) {
  const int64_t whole = x.count < kLeastRows ? 0 : x.count / kTileRows * kTileRows;
  if (whole > 0) {
    std::array<Eights, kFastChunk / kEight> levels;
    for (int64_t step = 0; step < weights.depth / kEight; ++step) {
      levels[step] = join_quads(weights.lines + 2 * step * kLineBytes);
    }
    for (int64_t row = 0; row < whole; row += kTileRows) {
      for (int64_t span = 0; span < weights.depth / Span; ++span) {
        add_span<Span>(&levels[span * Span / kEight], weights.scales[span],
                       x.data + row * x.stride + span * rounded_bytes(Span, Span), x.stride,
                       lines + row);
      }
    }
  }
  // NEON has one such kernel for all decoders.
  Multiply* for_the_rest = neon_kernels().fast.front().tile[span_index(Span)];
  for_the_rest(weights, {x.data + whole * x.stride, x.stride, x.count - whole}, lines + whole);
}

}  // namespace
}  // namespace packmul::detail::cpu

PACKMUL_END_TARGET

const packmul::detail::cpu::Kernels& packmul::detail::cpu::neon_i8mm_kernels() {
  static const Kernels kernels = [] {
    Kernels changed = neon_kernels();
    changed.isa = "neon_i8mm";
    for (FastKernels& fast : changed.fast) {
      if (!fast.exists()) continue;
      fast.tile = {multiply_tiles<16>, multiply_tiles<32>, multiply_tiles<64>};
      fast.most_packed_rows = std::min(fast.most_packed_rows, kLeastRows - 1);
    }
    return changed;
  }();
  return kernels;
}

#endif
