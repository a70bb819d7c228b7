#include "cpu/decode.h"

#include <algorithm>
#include <array>

#include "cpu/kernels.h"
#include "tensor/scalings.h"

namespace packmul::detail::cpu {
namespace {

// Decodes `count` columns of a panel's row, from `column`, into the slice `to` of `out`.
void decode_piece(const Packed& weight, Panel panel, int lane, int64_t column, Slice to,
                  const MutableArrayView& out) {
  const Geometry& geometry = weight.geometry();
  const ResidentScalings scalings(weight);
  const float* table = weight.table();
  const bool has_offset = weight.format().has_offset();
  const int64_t start = column / kBlock * kBlock;
  const int64_t end = column + to.count;

  std::array<uint8_t, kPiece> codes;
  std::array<float, kPiece> values;
  weight.read_codes(panel, lane, start, end - start, codes.data());
  for (int64_t next = column; next < end;) {
    const Run run = geometry.run(panel, lane, next);
    const Scaling scaling = scalings(panel, lane, run);
    for (const int64_t stop = std::min(run.end, end); next < stop; ++next) {
      values[next - column] = decode(table[codes[next - start]], scaling, has_offset);
    }
  }
  saturate(out.dtype, values.data(), to.count);
  if (to.stride == 1) {
    active_kernels().narrow(values.data(), to.count, out.dtype,
                            static_cast<std::byte*>(out.data) + to.first * size_of(out.dtype));
  } else {
    write_floats(out.data, out.dtype, to, values.data());
  }
}

// For a tensor that is held as one matrix.
void decode_row(const Packed& weight, int64_t row, int64_t column, Slice to,
                const MutableArrayView& out) {
  decode_piece(weight, weight.geometry().panel(0, row / kLanes), static_cast<int>(row % kLanes),
               column, to, out);
}

}  // namespace

void dequantize(const Packed& weight, const MutableArrayView& out) {
  const Geometry& geometry = weight.geometry();
  for_each_piece(geometry, [&](Panel panel, int lane, int64_t column, int64_t count) {
    decode_piece(weight, panel, lane, column,
                 geometry.elements(panel.first_row + lane, column, count), out);
  });
}

void decode_across(const Packed& weight, int64_t index, int64_t first, int64_t count, float* to) {
  const MutableArrayView out{to, DType::kFloat32, {}};
  for (int64_t i = 0; i < count; ++i) decode_row(weight, first + i, index, {i, 1}, out);
}

void embedding(const Packed& weight, std::span<const int64_t> ids, const MutableArrayView& out) {
  const int64_t width = weight.spec().shape[1];
  parallel_ranges(std::ssize(ids), width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (weight.spec().axis == 0) {  // the table is held transposed
        for (int64_t j = 0; j < width; ++j) decode_row(weight, j, ids[i], {i * width + j, 1}, out);
      } else {
        for (int64_t j = 0; j < width; j += kPiece) {
          decode_row(weight, ids[i], j, {i * width + j, std::min(kPiece, width - j)}, out);
        }
      }
    }
  });
}

}  // namespace packmul::detail::cpu
