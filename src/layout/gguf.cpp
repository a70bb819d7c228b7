// ggml's blocks, as GGUF files hold them: `weight` is uint8 [..., bytes in a row].
//
// Each type is described as the runs of bits that make up a block, and one routine moves those in
// either direction.
#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/threads.h"
#include "base/unroll.h"
#include "layout/exchange.h"

namespace packmul::detail {
namespace {

// A block's arrays, each seen as bytes: its codes, and then one for each `Field`.
enum Source : uint8_t { kCodes, kScales, kOffsets, kSuperScales, kSuperOffsets, kSources };

// `width` bits, from `low_bit`, of `count` bytes of a source, from `first`. Runs of `run` of them
// go to consecutive bytes from `at`, each run above the last, until those bytes are full.
struct Bits {
  Source source = kCodes;
  int at = 0;
  int count = 0;
  int width = 8;
  int run = 1;
  int low_bit = 0;
  int first = 0;
  int shift = 0;
};

struct Type {
  std::string_view format;
  int values;
  int bytes;
  std::array<Bits, 10> pieces;
  // Most signed numbers are in offset binary, which is ours with the top bit flipped.
  uint8_t code_flip = 0;
  uint8_t scale_flip = 0;
};

constexpr Bits half(Source source, int at) { return {source, at, 2}; }

// In Q4_K and Q5_K, the last four 6-bit scales and minimums are cut up to fit among the first.
constexpr Type with_minimums(std::string_view format, int bytes, Bits low, Bits high = {}) {
  return {format,
          256,
          bytes,
          {half(kSuperScales, 0), half(kSuperOffsets, 2), Bits{kScales, 4, 4, 6, 4},
           Bits{kOffsets, 8, 4, 6, 4}, Bits{kScales, 12, 4, 4, 4, 0, 4},
           Bits{kOffsets, 12, 4, 4, 4, 0, 4, 4}, Bits{kScales, 4, 4, 2, 4, 4, 4, 6},
           Bits{kOffsets, 8, 4, 2, 4, 4, 4, 6}, low, high}};
}

constexpr std::array kTypes{
    Type{"q4_0", 32, 18, {half(kScales, 0), Bits{kCodes, 2, 32, 4, 16}}, 8},
    Type{"q4_1", 32, 20, {half(kScales, 0), half(kOffsets, 2), Bits{kCodes, 4, 32, 4, 16}}},
    Type{"q5_0",
         32,
         22,
         {half(kScales, 0), Bits{kCodes, 2, 32, 1, 1, 4}, Bits{kCodes, 6, 32, 4, 16}},
         16},
    Type{"q5_1",
         32,
         24,
         {half(kScales, 0), half(kOffsets, 2), Bits{kCodes, 4, 32, 1, 1, 4},
          Bits{kCodes, 8, 32, 4, 16}}},
    Type{"q8_0", 32, 34, {half(kScales, 0), Bits{kCodes, 2, 32, 8, 32}}},
    Type{"q2_k",
         256,
         84,
         {Bits{kScales, 0, 16, 4, 16}, Bits{kOffsets, 0, 16, 4, 16, 0, 0, 4},
          Bits{kCodes, 16, 256, 2, 32}, half(kSuperScales, 80), half(kSuperOffsets, 82)}},
    Type{"q3_k",
         256,
         110,
         {Bits{kCodes, 0, 256, 1, 32, 2}, Bits{kCodes, 32, 256, 2, 32}, Bits{kScales, 96, 16, 4, 8},
          Bits{kScales, 104, 16, 2, 4, 4}, half(kSuperScales, 108)},
         4,
         32},
    with_minimums("q4_k", 144, {kCodes, 16, 256, 4, 32}),
    with_minimums("q5_k", 176, {kCodes, 48, 256, 4, 32}, {kCodes, 16, 256, 1, 32, 4}),
    Type{"q6_k",
         256,
         210,
         {Bits{kCodes, 0, 256, 4, 64}, Bits{kCodes, 128, 256, 2, 32, 4},
          Bits{kScales, 192, 16, 8, 16}, half(kSuperScales, 208)},
         32},
    Type{"iq4_nl", 32, 18, {half(kScales, 0), Bits{kCodes, 2, 32, 4, 16}}},
    Type{"iq4_xs",
         256,
         136,
         {half(kSuperScales, 0), Bits{kScales, 2, 8, 2, 1, 4}, Bits{kScales, 4, 8, 4, 1},
          Bits{kCodes, 8, 256, 4, 16}},
         0,
         32},
    Type{"mxfp4", 32, 17, {Bits{kScales, 0, 1}, Bits{kCodes, 1, 32, 4, 16}}},
};

constexpr std::string_view kHeld =
    "q4_0, q4_1, q5_0, q5_1, q8_0, q2_k to q6_k, iq4_nl, iq4_xs and mxfp4";

constexpr int bytes_of(const Type& type, Source source) {
  int bytes = 0;
  for (const Bits& bits : type.pieces) {
    if (bits.source == source) bytes = std::max(bytes, bits.first + bits.count);
  }
  return bytes;
}

// Whichever side is written starts as zeros.
template <bool kWritesBlock, Bits kBits, class Plain, class Block>
PACKMUL_INLINE void move_bits(Plain* __restrict plain, Block* __restrict block, uint8_t flip) {
  constexpr int kRunsInByte = 8 / kBits.width;
  constexpr int kMask = (1 << kBits.width) - 1;
#pragma GCC unroll 32
  for (int run = 0; run < kBits.count / kBits.run; ++run) {
    const int shift = kBits.shift + run % kRunsInByte * kBits.width;
    Block* bytes = block + kBits.at + run / kRunsInByte * kBits.run;
    Plain* numbers = plain + kBits.first + run * kBits.run;
#pragma GCC unroll 1
    for (int i = 0; i < kBits.run; ++i) {
      if constexpr (kWritesBlock) {
        bytes[i] |= static_cast<uint8_t>(((numbers[i] ^ flip) >> kBits.low_bit & kMask) << shift);
      } else {
        numbers[i] |= static_cast<uint8_t>(((bytes[i] >> shift ^ flip >> kBits.low_bit) & kMask)
                                           << kBits.low_bit);
      }
    }
  }
}

template <bool kWritesBlocks, size_t kIndex, class Block>
void move_blocks_of(const Parts& parts, Block* blocks) {
  static constexpr const Type& kType = kTypes[kIndex];
  const std::array<std::byte*, kSources> arrays{parts.codes.data(), parts.scales.data(),
                                                parts.offsets.data(), parts.super_scales.data(),
                                                parts.super_offsets.data()};
  parallel_ranges(parts.codes.size() / kType.values, kType.values, [=](int64_t begin, int64_t end) {
    if constexpr (kWritesBlocks) {
      std::memset(blocks + begin * kType.bytes, 0, (end - begin) * kType.bytes);
    } else {
      for (int source = 0; source < kSources; ++source) {
        const int bytes = bytes_of(kType, static_cast<Source>(source));
        std::fill_n(arrays[source] + begin * bytes, (end - begin) * bytes, std::byte{});
      }
    }
    const auto move = [&]<size_t kPiece>(int64_t index) PACKMUL_INLINE_LAMBDA {
      constexpr Bits kBits = kType.pieces[kPiece];
      constexpr int kBytes = bytes_of(kType, kBits.source);
      const uint8_t flip = kBits.source == kCodes    ? kType.code_flip
                           : kBits.source == kScales ? kType.scale_flip
                                                     : 0;
      move_bits<kWritesBlocks, kBits>(
          reinterpret_cast<uint8_t*>(arrays[kBits.source]) + index * kBytes,
          blocks + index * kType.bytes, flip);
    };
    for (int64_t index = begin; index < end; ++index) {
      [&]<size_t... kPiece>(std::index_sequence<kPiece...>) PACKMUL_INLINE_LAMBDA {
        (move.template operator()<kPiece>(index), ...);
      }(std::make_index_sequence<kType.pieces.size()>());
    }
  });
}

// The blocks are written unless they are const.
template <class Block>
void move_blocks(const Type& type, const Parts& parts, Block* blocks) {
  with_constant<0, int{kTypes.size()} - 1>(
      static_cast<int>(&type - kTypes.data()),
      [&](auto index) { move_blocks_of<!std::is_const_v<Block>, index>(parts, blocks); });
}

const Type* find_type(const Format& format) {
  const auto* found = std::find_if(kTypes.begin(), kTypes.end(),
                                   [&](const Type& type) { return type.format == format.name; });
  return found == kTypes.end() ? nullptr : found;
}

}  // namespace

Tensors export_gguf(const Export& out) {
  const Type* type = find_type(out.format());
  out.require_format(type != nullptr, kHeld);
  out.require_own_order();
  out.require_group_size({out.format().default_group_size});
  out.require_row_groups();
  out.require_multiple(type->values, "the block size");
  Shape shape = out.spec().shape;
  shape.back() = shape.back() / type->values * type->bytes;
  const Array blocks(DType::kUInt8, shape);
  move_blocks(*type, out.parts, blocks.data<uint8_t>());
  return {{"weight", blocks}};
}

Parts import_gguf(const Import& in) {
  const Format& format = in.format();
  const Type* type = find_type(format);
  in.require_format(type != nullptr, format, kHeld);
  const ArrayView& blocks = in.get("weight", DType::kUInt8);
  if (blocks.shape.empty() || blocks.shape.back() % type->bytes != 0) {
    fail(in.op, "the rows of 'weight' must be whole ", format.name, " blocks of ", type->bytes,
         " bytes, but its shape is ", blocks.shape);
  }
  Shape shape = blocks.shape;
  shape.back() = element_count({shape.back() / type->bytes, type->values});
  Parts parts(in.recorded_spec(make_spec(in.op, format, shape, DType::kFloat32, std::nullopt, -1)));
  move_blocks(*type, parts, static_cast<const uint8_t*>(blocks.data));
  return parts;
}

}  // namespace packmul::detail
