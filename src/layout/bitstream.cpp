#include "layout/bitstream.h"

#include <algorithm>
#include <cstring>

#include "base/threads.h"
#include "base/unroll.h"

namespace packmul::detail {
namespace {

// Eight codes, a byte each, are `Bits` bytes of stream. These close or open the gaps between them
// in three steps: within pairs of codes, within fours, and within the eight.
template <int Bits, int Codes>
constexpr uint64_t kLowHalves = [] {
  uint64_t mask = 0;
  for (int at = 0; at < 64; at += 16 * Codes) mask |= ((uint64_t{1} << Bits * Codes) - 1) << at;
  return mask;
}();

template <int Bits, int Codes = 1>
uint64_t squeeze(uint64_t word) {
  constexpr uint64_t kLow = kLowHalves<Bits, Codes>;
  word = (word & kLow) | (word >> 8 * Codes & kLow) << Bits * Codes;
  if constexpr (Codes < 4) word = squeeze<Bits, 2 * Codes>(word);
  return word;
}

template <int Bits, int Codes = 4>
uint64_t spread(uint64_t word) {
  constexpr uint64_t kLow = kLowHalves<Bits, Codes>;
  word = (word & kLow) | (word >> Bits * Codes & kLow) << 8 * Codes;
  if constexpr (Codes > 1) word = spread<Bits, Codes / 2>(word);
  return word;
}

// Calls `move(bits, code_at, byte_at, codes, bytes)` for each run of eight codes or, at the end of
// a row, fewer.
template <class Move>
void for_each_eight(const Shape& shape, int code_bits, DType word, const Move& move) {
  constexpr int64_t kPiece = 1 << 14;
  const int64_t length = shape.back();
  const int64_t rows = element_count({shape.begin(), shape.end() - 1});
  const int64_t row_bytes = stream_shape(shape, code_bits, word).back() * size_of(word);
  const int64_t pieces = ceil_div(length, kPiece);
  with_constant<1, 8>(code_bits, [&](auto bits) {
    parallel_ranges(rows * pieces, std::min(length, kPiece), [&](int64_t begin, int64_t end) {
      const Move own = move;  // a copy, which the stores can't alias
      for (int64_t i = begin; i < end; ++i) {
        const int64_t first = i % pieces * kPiece;
        int64_t code_at = i / pieces * length + first;
        int64_t byte_at = i / pieces * row_bytes + first / 8 * bits;
        int64_t left = std::min(kPiece, length - first);
        for (; left >= 8; left -= 8, code_at += 8, byte_at += bits) {
          own(bits, code_at, byte_at, 8, bits);
        }
        if (left > 0) own(bits, code_at, byte_at, left, ceil_div(left * bits, 8));
      }
    });
  });
}

}  // namespace

Shape stream_shape(Shape codes, int bits, DType word) {
  codes.back() = ceil_div(codes.back() * bits, 8 * size_of(word));
  return codes;
}

Array pack_bits(const Array& codes, int bits, DType word) {
  Array stream(word, stream_shape(codes.shape(), bits, word));
  if (codes.shape().back() * bits % (8 * size_of(word)) != 0) {
    std::memset(stream.data(), 0, stream.nbytes());
  }
  for_each_eight(codes.shape(), bits, word,
                 [from = codes.data(), to = stream.data()](
                     auto width, int64_t code_at, int64_t byte_at, size_t count, size_t bytes)
                     PACKMUL_INLINE_LAMBDA {
                       uint64_t eight = 0;
                       std::memcpy(&eight, from + code_at, count);
                       eight = squeeze<width>(eight);
                       std::memcpy(to + byte_at, &eight, bytes);
                     });
  return stream;
}

void unpack_bits(const ArrayView& stream, int bits, const Array& codes) {
  for_each_eight(codes.shape(), bits, stream.dtype,
                 [from = static_cast<const std::byte*>(stream.data), to = codes.data()](
                     auto width, int64_t code_at, int64_t byte_at, size_t count, size_t bytes)
                     PACKMUL_INLINE_LAMBDA {
                       uint64_t eight = 0;
                       std::memcpy(&eight, from + byte_at, bytes);
                       eight = spread<width>(eight);
                       std::memcpy(to + code_at, &eight, count);
                     });
}

}  // namespace packmul::detail
