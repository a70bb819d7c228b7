#include "cpu/decode.h"

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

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

// Decodes row `row_of(i)` of an ordered tensor, over all its matrices, into row i of `out`.
template <class RowOf>
void decode_ordered(const Packed& weight, int64_t count, const RowOf& row_of,
                    const MutableArrayView& out) {
  const Packed held = weight.held();
  const int64_t columns = held.geometry().columns;
  const int64_t rows = held.geometry().rows;
  const auto last = static_cast<uint32_t>(columns - 1);
  parallel_ranges(count, columns, [&](int64_t begin, int64_t end) {
    std::vector<float> as_held(columns);
    std::vector<float> values(columns);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t section = row_of(i) / rows;
      const int64_t row = row_of(i) % rows;
      for (int64_t j = 0; j < columns; j += kPiece) {
        decode_piece(held, held.geometry().panel(section, row / kLanes),
                     static_cast<int>(row % kLanes), j, {j, std::min(kPiece, columns - j)},
                     {as_held.data(), DType::kFloat32, {}});
      }
      const uint32_t* places = weight.places(section);
      for (int64_t j = 0; j < columns; ++j) values[j] = as_held[std::min(places[j], last)];
      saturate(out.dtype, values.data(), columns);
      write_floats(out.data, out.dtype, {i * columns, columns}, values.data());
    }
  });
}

}  // namespace

void dequantize(const Packed& weight, const MutableArrayView& out) {
  const Geometry& geometry = weight.geometry();
  if (weight.spec().is_ordered()) {
    decode_ordered(weight, geometry.matrices * geometry.rows, std::identity(), out);
    return;
  }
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
  if (weight.spec().is_ordered()) {
    decode_ordered(weight, std::ssize(ids), [&](int64_t i) { return ids[i]; }, out);
    return;
  }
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
