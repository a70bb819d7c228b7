// What an instruction set provides for the layers between a model's products. All arrays are
// float32, of any length and alignment, and a result depends on nothing but its own row.
#pragma once

#include <cstddef>
#include <cstdint>

#include "packmul/array.h"

namespace packmul::detail::cpu {

struct NormWeights {
  const float* gains;
  const float* biases;  ///< Or null.
  int64_t count;
  float epsilon;
  bool centered;  ///< Whether the mean is taken off first.
};

enum class Curve : uint8_t { kSilu, kGelu, kGeluTanh, kRelu };

/// `curve(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.
struct Gate {
  Curve curve;
  float sharpness;  ///< SiLU is `x * sigmoid(sharpness * x)`.
  float limit;
  float up_offset;
  int stride;  ///< Of both inputs: 1, or 2 if they alternate.
};

/// The cache is held in *pages* of this many positions. Attention takes a softmax over each page by
/// itself, and merges those in order. So its arithmetic is fixed by positions alone, whether the
/// pages are shared among threads or a tile of queries passes over them all.
inline constexpr int kPagePositions = 256;
/// Within a page, each *strip* of this many keys is transposed, so that a vector lane is a key.
inline constexpr int kStripPositions = 64;

/// One head of one page. Rows of `width` are padded with zeros to a multiple of 16.
struct HeadPage {
  const std::byte* keys;    ///< [strip][width][position]
  const std::byte* values;  ///< [position][width]
  DType dtype;              ///< float16 or float32.
  int64_t width;
};

/// The positions of a page that a query sees.
struct Visible {
  int begin;
  int end;
};

/// A softmax over some keys is held as `width` sums of weighted values and then these, in a line
/// of their own. The weights are `exp(score - greatest)`.
struct SoftmaxTotals {
  float greatest;
  float weight;
};

constexpr int64_t softmax_floats(int64_t width) { return width + 16; }

struct LayerKernels {
  /// `to += factor * from`.
  void (*add)(const float* from, float factor, int64_t count, float* to);
  void (*normalize)(const float* x, const NormWeights& weights, float* out);
  /// Turns each pair `x[i]`, `x[i + pairs]`.
  void (*rotate)(const float* cosines, const float* sines, int64_t pairs, float* x);
  /// `ups` is null if there is no gating. `out` may be `gates`.
  void (*activate)(const Gate& gate, const float* gates, const float* ups, int64_t count,
                   float* out);
  /// `x = cap * tanh(x / cap)`.
  void (*soft_cap)(float cap, int64_t count, float* x);
  /// NaN if any is.
  float (*greatest)(const float* x, int64_t count);
  /// `out = exp((x - shift) * gain)`, or 0 below e^-64. Returns the sum.
  float (*exponentiate)(const float* x, float shift, float gain, int64_t count, float* out);

  /// The softmax of each of `rows` queries over a page. Queries are `page.width` long and already
  /// scaled, and `cap` is 0 for none.
  void (*attend)(const HeadPage& page, const float* queries, const Visible* visible, int64_t rows,
                 float cap, float* softmaxes);
  void (*merge)(const float* softmax, int64_t width, float* into);
};

}  // namespace packmul::detail::cpu
