// What an instruction set provides. A kernel fills given memory from given memory, a panel at a
// time; threads and scratch belong to its caller. The code is in kernel/, written once over a
// decoder and over the thin layer in isa/.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "cpu/layer_kernels.h"
#include "format/floats.h"
#include "packmul/kinds.h"
#include "tensor/plane_traits.h"

namespace packmul::detail::cpu {

/// One float for each row of a panel.
struct alignas(kCacheLine) FloatLine {
  std::array<float, kLanes> lanes;
};

/// A *span* is the run of inputs over which kernels hold scales constant: 16, 32 or 64 of them.
/// A kernel's weight is `element * scale + offset`, for whatever element its decoder yields.
struct SpanScales {
  FloatLine scale;
  FloatLine offset;
};

inline constexpr int kSpanChoices = 3;
constexpr int span_index(int span) { return span / 32; }

/// Spans are powers of two, and a division here would show in the time of one row.
constexpr int64_t whole_spans(int64_t inputs, int span) {
  return inputs >> std::countr_zero(static_cast<unsigned>(span));
}

/// A row of `fast` activations is, span by span, this header and then the span's int8 values.
struct SpanHeader {
  float scale;
  float sum;  ///< Of the rounded values, times the scale. Offsets multiply this.
};

constexpr int64_t rounded_bytes(int64_t inputs, int span) {
  return whole_spans(inputs, span) * (span + int64_t{sizeof(SpanHeader)});
}

/// Levels that go no higher than this can meet *paired* activations, which are rounded so that no
/// two neighbours sum past 129. Their two products then fit 16 bits, which on x86 without VNNI
/// saves one instruction in four. Every instruction set rounds alike, so that results agree.
inline constexpr int kPairedTop = 252;
inline constexpr int kPairedZero = 128;

/// The form that a kernel takes its activations in.
struct Form {
  int span = 0;  ///< That they are rounded in, or 0 if they stay floats.
  bool paired = false;

  bool operator==(const Form&) const = default;
  int index() const {
    return span == 0 ? 2 * kSpanChoices : 2 * span_index(span) + (paired ? 1 : 0);
  }
};

inline constexpr int kForms = 2 * kSpanChoices + 1;

/// A format's table, in the forms that decoders look it up in.
struct Tables {
  const float* entries = nullptr;
  /// For integers: the held code that stands for zero.
  int zero = 0;
  /// For 16 entries: byte b of entry i is `entry_bytes[b][i]`.
  std::array<std::array<uint8_t, 16>, 4> entry_bytes{};
  /// The small unsigned integers that `fast` multiplies by: for each of 16 entries, or for each of
  /// a minifloat's magnitudes.
  std::array<uint8_t, 64> levels{};
  /// For 256 entries: whether entry `254 - i` is the negative of entry i.
  bool mirrored = false;
};

// Inputs taken at a time, so that a tile of either kind is 16 KiB, half of a first-level cache.
inline constexpr int kFastChunk = 1024;
inline constexpr int kFloatChunk = 256;

/// Some inputs of one full-width panel.
struct Weights {
  const std::byte* lines;  ///< Packed codes, or the tile that they were expanded to.
  const SpanScales* scales;
  const Tables* tables;
  int span;
  int64_t depth;  ///< How many inputs. For codes, whole blocks and whole spans.
};

/// Rows of activations, from the first input that the weights cover.
struct Rows {
  const std::byte* data;
  int64_t stride;  ///< In bytes.
  int64_t count;
};

/// Adds each row's products to its line of `sums`, in the order of the inputs. Packed and tile
/// kernels do the same arithmetic, so which of them ran never shows in a result.
/// Passed by value, `x` would be copied through memory, which stalls the short calls for patches.
using Multiply = void(const Weights& weights, const Rows& x, FloatLine* sums);
using Expand = void(const Weights& weights, std::byte* tile);

/// Rounds weights to a tile of paired levels, under new scales. It returns whether that lost too
/// much for `fast`'s bound, so that what is left of them needs a second pass.
using RoundWeights = bool(const Weights& weights, std::byte* tile, SpanScales* scales);

// Each decoder has kernels that multiply packed codes directly, for a few rows. For more, its codes
// are expanded once into a tile that stays in the first-level cache.

struct ExactKernels {
  Multiply* packed = nullptr;
  Expand* expand = nullptr;  ///< To a `FloatLine` for each input, for `multiply_floats`.
};

struct FastKernels {
  std::array<Multiply*, kSpanChoices> packed{};
  std::array<Multiply*, kSpanChoices> tile{};
  /// To a line of levels for each quad. A decoder with no fixed levels may have `round` instead.
  Expand* expand = nullptr;
  std::array<RoundWeights*, kSpanChoices> round{};
  bool paired = false;
  /// Up to this many rows, multiplying packed codes beats expanding them.
  int most_packed_rows = 0;
  /// What the dot product subtracts from every level, to make it a signed byte.
  int level_bias = 0;

  bool exists() const { return tile.front() != nullptr; }
};

enum class Decoder : uint8_t {
  kInteger1,
  kInteger2,
  kInteger3,
  kInteger4,
  kInteger5,
  kInteger6,
  kInteger7,
  kInteger8,
  kSmallTable,
  kTable,
  kE2M3,
  kE3M2,
  kE4M3,
  kE5M2,
  kLargeTable,
  kCount,
};

template <class T>
using ByDecoder = std::array<T, static_cast<size_t>(Decoder::kCount)>;

/// The greatest level of `Decoder::kSmallTable`: enough for E2M1, doubled and made unsigned.
inline constexpr int kSmallTableTop = 24;
/// The level of zero in `Decoder::kE2M3`, whose magnitudes are eighths up to 60.
inline constexpr int kE2M3Zero = 64;

/// For the types that take whole bytes.
constexpr int scale_bytes(ScaleType type) {
  if (type == ScaleType::kFloat32) return 4;
  return type == ScaleType::kFloat16 || type == ScaleType::kBFloat16 ? 2 : 1;
}

/// A weight's `Scales`, and what a plan makes of them.
struct ScaleCoding {
  ScaleType type = ScaleType::kFloat32;
  ScaleType super_type = ScaleType::kFloat32;
  int bits = 0;
  int offset_bits = 0;
  int super_shift = 0;
  int64_t spans_per_group = 1;
  /// An entry of the table is `(element + shift) * unit`.
  float unit = 1;
  float shift = 0;
  /// Under `ScaleType::kDynamic8`, a scale is `table[code] * super scale + added`.
  const float* table = nullptr;
  float added = 0;
};

/// One panel's interleaved scales, from the start of its rows. Arrays that it lacks are not read.
struct ScaleSource {
  const ScaleCoding* coding;
  const std::byte* scales;
  const std::byte* offsets = nullptr;
  const std::byte* super_scales = nullptr;  ///< The whole tensor's, if they are nested.
  const std::byte* super_offsets = nullptr;
  int width = kLanes;
  int64_t groups = 1;         ///< In a row; spans beyond take the last.
  int64_t groups_before = 0;  ///< In the tensor's earlier rows.
  int64_t first_group = 0;    ///< The one that the first span is in.
  int64_t spans_in_first = 1;
};

using ExpandScales = void(const ScaleSource& source, int64_t spans, SpanScales* scales);

/// For each row of a panel, how many inputs of a span come before its next group starts.
struct alignas(kCacheLine) Boundary {
  std::array<int32_t, kLanes> lanes;
};

struct Kernels {
  std::string_view isa;
  /// Like `FastKernels::most_packed_rows`.
  int most_packed_exact_rows;
  ByDecoder<ExactKernels> exact;
  ByDecoder<FastKernels> fast;

  Multiply* multiply_floats;
  /// The same for so many tiles at once, `kFloatChunk` lines apart. Their sums follow each other.
  int float_tiles;
  Multiply* multiply_float_tiles;
  ExpandScales* (*scale_expander)(const ScaleCoding& coding, Offset offset);

  /// For groups that end inside a span, after which the next span's scales apply.
  /// This scales a tile of bare elements; `weights.scales` has one more entry than there are spans.
  void (*scale_across)(const Weights& weights, const Boundary* boundaries, FloatLine* tile);
  /// This moves the levels after each block's boundary to `after`, leaving `zero` in their place.
  void (*split_levels)(int64_t blocks, const Boundary* boundaries, uint8_t zero, std::byte* tile,
                       std::byte* after);

  /// For a `FloatLine` for each input.
  std::array<RoundWeights*, kSpanChoices> round_floats;
  /// Takes what was `rounded` off the floats that it came from.
  void (*keep_leftovers)(const Weights& rounded, FloatLine* floats);
  /// Raises each lane of `peaks` to the greatest magnitude in that lane, which may be NaN.
  void (*raise_peaks)(const FloatLine* floats, int64_t depth, FloatLine& peaks);
  /// To a line of int8's held codes for each quad.
  void (*round_to_bytes)(const FloatLine* floats, int64_t depth, const FloatLine& factors,
                         std::byte* lines);

  /// `to[j].lanes[i] = from[i * stride + j]`, for i and j below 16.
  void (*transpose)(const float* from, int64_t stride, FloatLine* to);
  void (*widen)(const void* from, DType dtype, int64_t count, float* to);
  void (*narrow)(const float* from, int64_t count, DType dtype, void* to);
  std::array<void (*)(const float* x, int64_t spans, std::byte* rounded), kForms - 1> round;

  /// Like a `Multiply`, for up to 16 rows of `depth` floats as a linear layer holds them.
  void (*multiply_plain)(const void* weights, DType dtype, int64_t outputs, int64_t depth, Rows x,
                         FloatLine* sums);

  LayerKernels layers;
};

/// The best instruction set that this CPU has, unless another was forced.
const Kernels& active_kernels();

// One for each file in isa/. Call one only on a CPU that has its instructions.
const Kernels& portable_kernels();
const Kernels& avx2_kernels();
const Kernels& avx_vnni_kernels();
const Kernels& avx512_kernels();
const Kernels& avx512_vnni_kernels();
const Kernels& amx_kernels();
const Kernels& neon_kernels();
const Kernels& neon_i8mm_kernels();

}  // namespace packmul::detail::cpu
