#include "cpu/activations.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/threads.h"
#include "cpu/scratch.h"

namespace packmul::detail::cpu {
namespace {

// Widens `count` inputs of a row, from `first`, with zeros for those past its end.
void widen_padded(const Kernels& kernels, const Matrix& x, int64_t row, int64_t first,
                  int64_t count, float* to) {
  const int64_t real = std::min(count, x.columns - first);
  const int64_t at = (row * x.columns + first) * size_of(x.dtype);
  kernels.widen(static_cast<const std::byte*>(x.data) + at, x.dtype, real, to);
  std::fill(to + real, to + count, 0.0F);
}

}  // namespace

void Activations::reshape(int64_t rows, int64_t columns, Form form) {
  static_assert(kFastChunk / kPatch <= 16);
  form_ = form;
  padded_ = round_up(columns, kBlock);
  // Rows are an odd number of cache lines apart, so that those of a tile fall in different sets.
  stride_ = (ceil_div(bytes_before(padded_), kCacheLine) | 1) * kCacheLine;
  chunks_ = form.span > 0 ? ceil_div(padded_, kFastChunk) : 0;
  data_.reserve(rows * stride_);
  if (form.span > 0) leftovers_.reserve(rows * stride_);
  patched_.assign(rows * chunks_, 0);
}

void Activations::set_row(const Kernels& kernels, int64_t row, const Matrix& x) {
  std::byte* to = data_.data() + row * stride_;
  if (form_.span == 0) {
    widen_padded(kernels, x, 0, 0, padded_, reinterpret_cast<float*>(to));
    return;
  }
  alignas(kCacheLine) std::array<float, kFastChunk> values;
  for (int64_t first = 0; first < padded_; first += kFastChunk) {
    const int64_t count = std::min<int64_t>(kFastChunk, padded_ - first);
    widen_padded(kernels, x, 0, first, count, values.data());
    kernels.round[form_.index()](values.data(), whole_spans(count, form_.span),
                                 to + bytes_before(first));
  }
  round_leftovers(kernels, x, row);
}

void Activations::copy_row(int64_t from, int64_t to) {
  copy_bytes(data_.data() + to * stride_, data_.data() + from * stride_, stride_);
  const auto masks = patched_.begin() + from * chunks_;
  if (std::any_of(masks, masks + chunks_, std::identity())) {
    std::copy_n(masks, chunks_, patched_.begin() + to * chunks_);
    copy_bytes(leftovers_.data() + to * stride_, leftovers_.data() + from * stride_, stride_);
  }
}

Activations Activations::of(const Kernels& kernels, const Matrix& x, Form form) {
  Activations result;
  result.reshape(x.rows, x.columns, form);
  const int64_t row_bytes = x.columns * size_of(x.dtype);
  parallel_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const std::byte* values = static_cast<const std::byte*>(x.data) + row * row_bytes;
      result.set_row(kernels, row, {values, x.dtype, 1, x.columns});
    }
  });
  return result;
}

void Activations::round_leftovers(const Kernels& kernels, const Matrix& x, int64_t row) {
  // Against the geometric mean of the row's scales. On SmolLM2-135M and GPT-2, this patches about a
  // tenth of the spans. Gaussian rows have none.
  constexpr float kStandsOut = 2.5F;
  const int length = form_.span;
  const int64_t span_bytes = rounded_bytes(length, length);
  const int64_t spans = padded_ / length;
  const std::byte* rounded = data_.data() + row * stride_;
  const auto scale_of = [&](int64_t span) {
    return load<SpanHeader>(rounded + span * span_bytes).scale;
  };
  int64_t logarithms = 0;  // a float's bits are close enough to one
  int64_t nonzero = 0;
  for (int64_t span = 0; span < spans; ++span) {
    logarithms += bits_of(scale_of(span));
    nonzero += scale_of(span) != 0 ? 1 : 0;
  }
  if (nonzero == 0) return;
  const float threshold = kStandsOut * from_bits(static_cast<uint32_t>(logarithms / nonzero));

  for (int64_t span = 0; span < spans; ++span) {
    if (!(scale_of(span) > threshold)) continue;
    const int64_t first = span * length / kPatch * kPatch;
    const int64_t count = std::min<int64_t>(kPatch, padded_ - first);
    alignas(kCacheLine) std::array<float, kPatch> left;
    widen_padded(kernels, x, 0, first, count, left.data());
    for (int64_t done = 0; done < count; done += length) {
      span = (first + done) / length;
      const float scale = scale_of(span);
      const auto* values =
          reinterpret_cast<const int8_t*>(rounded + span * span_bytes + sizeof(SpanHeader));
      for (int i = 0; i < length; ++i) left[done + i] -= scale * static_cast<float>(values[i]);
    }
    kernels.round[form_.index()](left.data(), count / length,
                                 leftovers_.data() + row * stride_ + bytes_before(first));
    patched_[row * chunks_ + first / kFastChunk] |= 1 << first % kFastChunk / kPatch;
  }
}

void Activations::find_patches(int64_t first, int64_t count, std::vector<Patch>& patches) const {
  patches.clear();
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const uint16_t* masks = &patched_[chunk];
    unsigned any = 0;
    for (int64_t row = first; row < first + count; ++row) any |= masks[row * chunks_];
    for (; any != 0; any &= any - 1) {
      const int bit = std::countr_zero(any);
      bool continues = false;
      for (int64_t row = first; row < first + count; ++row) {
        const bool patched = (masks[row * chunks_] >> bit & 1) != 0;
        if (patched && !continues) patches.push_back({chunk * kFastChunk + bit * kPatch, row, 0});
        if (patched) ++patches.back().rows;
        continues = patched;
      }
    }
  }
}

void transpose(const Kernels& kernels, const Matrix& x, float* to, int64_t stride) {
  // A block at a time, large enough each way to read and write whole runs of memory.
  constexpr int64_t kSide = 128;
  const int64_t down = ceil_div(x.rows, kSide);
  parallel_ranges(down * ceil_div(x.columns, kSide), kSide * kSide,
                  [&](int64_t begin, int64_t end) {
                    float* staged = thread_scratch().float_tiles.front().front().lanes.data();
                    std::array<std::array<FloatLine, kLanes>, kSide / kLanes> turned;
                    for (int64_t i = begin; i < end; ++i) {
                      const int64_t row = i % down * kSide;
                      const int64_t column = i / down * kSide;
                      const int64_t rows = std::min(kSide, x.rows - row);
                      const int64_t columns = std::min(kSide, x.columns - column);
                      for (int64_t r = 0; r < rows; ++r) {
                        widen_padded(kernels, x, row + r, column, columns, staged + r * kSide);
                      }
                      for (int64_t c = 0; c < columns; ++c) {
                        float* out = to + (column + c) * stride + row;
                        for (int64_t r = 0; r < rows; r += kLanes) {
                          auto& square = turned[r / kLanes];
                          if (c % kLanes == 0)
                            kernels.transpose(staged + r * kSide + c, kSide, square.data());
                          if (r + kLanes <= rows) {
                            store(out + r, 0, square[c % kLanes]);
                          } else {
                            std::copy_n(square[c % kLanes].lanes.begin(), rows - r, out + r);
                          }
                        }
                      }
                    }
                  });
}

// Only dense products take these, and they read no padding.
Activations Activations::transposed(const Kernels& kernels, const Matrix& x) {
  Activations result;
  result.reshape(x.columns, x.rows, {});
  transpose(kernels, x, reinterpret_cast<float*>(result.data_.data()),
            result.stride_ / sizeof(float));
  return result;
}

Activations Activations::from_codes(const Parts& x, int span, bool scaled) {
  const int64_t columns = x.spec.shape[1];
  Activations result;
  result.reshape(x.spec.shape[0], columns, {span});
  const int sign = 1 << (x.spec.format->bits - 1);
  parallel_ranges(x.spec.shape[0], columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::byte* to = result.data_.data() + row * result.stride_;
      for (int64_t first = 0; first < result.padded_;
           first += span, to += rounded_bytes(span, span)) {
        const uint8_t* __restrict codes = x.codes.data<uint8_t>() + row * columns + first;
        auto* __restrict values = reinterpret_cast<int8_t*>(to + sizeof(SpanHeader));
        const int64_t real = std::clamp<int64_t>(columns - first, 0, span);
        int sum = 0;
        for (int64_t i = 0; i < real; ++i)
          sum += values[i] = static_cast<int8_t>((codes[i] ^ sign) - sign);
        std::fill(values + real, values + span, 0);
        const float scale = scaled ? x.scales.data<float>()[row] : 1;
        store(to, 0, SpanHeader{scale, scale * static_cast<float>(sum)});
      }
    }
  });
  return result;
}

}  // namespace packmul::detail::cpu
