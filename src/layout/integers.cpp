#include "layout/integers.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "base/threads.h"
#include "base/unroll.h"

namespace packmul::detail {

Array transposed(const ArrayView& matrix) {
  constexpr int64_t kSide = 32;
  const int64_t rows = matrix.shape[0];
  const int64_t columns = matrix.shape[1];
  Array turned(matrix.dtype, {columns, rows});
  const int64_t strips = rows > 0 ? ceil_div(columns, kSide) : 0;
  with_constant<1, 4>(static_cast<int>(size_of(matrix.dtype)), [&](auto bytes) {
    parallel_ranges(strips, kSide * rows, [&, bytes](int64_t begin, int64_t end) {
      const auto* from = static_cast<const std::byte*>(matrix.data);
      std::byte* to = turned.data();
      for (int64_t row = 0; row < rows; row += kSide) {
        const int64_t count = std::min(kSide, rows - row);
        for (int64_t column = begin * kSide; column < std::min(end * kSide, columns); ++column) {
          for (int64_t i = row; i < row + count; ++i) {
            std::memcpy(to + (column * rows + i) * bytes, from + (i * columns + column) * bytes,
                        bytes);
          }
        }
      }
    });
  });
  return turned;
}

void flip_signs(const Array& codes, int bits) {
  const auto sign = static_cast<uint8_t>(1 << (bits - 1));
  for (uint8_t& code : std::span(codes.data<uint8_t>(), codes.size())) code ^= sign;
}

ZeroPointed zero_pointed(const Export& out) {
  const Format& format = out.format();
  const bool symmetric = format.family == Family::kInteger;
  out.require_format(symmetric || format.family == Family::kAffine, "integers");
  if (!symmetric && out.spec().scales.offset != Offset::kZeroPoint) {
    fail(out.op, "the layout holds ", format.name, " only with integer zero points");
  }
  out.require_rank(2, 2);
  out.require_row_groups();
  if (!symmetric) return {codes_in_order(out.parts), out.parts.offsets};
  const Array codes(codes_in_order(out.parts).view());
  flip_signs(codes, format.bits);
  const Array zeros(DType::kUInt8, out.by_row(out.parts.scales).shape());
  std::fill_n(zeros.data<uint8_t>(), zeros.size(), 1 << (format.bits - 1));
  return {codes, zeros};
}

Array group_indices(const Export& out) {
  const int64_t columns = out.spec().shape.back();
  if (columns > INT32_MAX) fail(out.op, "the layout counts columns in 32 bits");
  Array indices(DType::kInt32, {columns});
  const std::span groups(indices.data<int32_t>(), columns);
  std::iota(groups.begin(), groups.end(), 0);
  const std::span places(out.parts.places.data<int32_t>(), out.parts.places.size());
  for (size_t first = 0; first < places.size(); first += columns) {
    if (!std::equal(places.begin(), places.begin() + columns, places.begin() + first)) {
      fail(out.op, "the layout has one order of columns for a matrix, but this has several");
    }
  }
  if (!places.empty()) std::copy_n(places.begin(), columns, groups.begin());
  for (int32_t& group : groups) group = static_cast<int32_t>(group / out.spec().group_size);
  return indices;
}

void apply_group_indices(const Import& in, std::string_view name, Parts& parts) {
  Spec& spec = parts.spec;
  const int64_t rows = spec.shape[0];
  const int64_t columns = spec.shape[1];
  const std::string what = concat("'", name, "'");
  check_shape(in.op, what, in.get(name).shape, {columns});
  const std::vector<int64_t> groups = read_integers(in.op, what, in.get(name));
  const int64_t count = ceil_div(columns, spec.group_size);
  const Array places(DType::kInt32, {1, columns});
  std::vector<int64_t> filled(count);
  bool shuffled = false;
  for (int64_t column = 0; column < columns; ++column) {
    const int64_t group = groups[column];
    const bool known = group >= 0 && group < count;
    const int64_t place = known ? group * spec.group_size + filled[group]++ : columns;
    if (place >= columns || filled[group] > spec.group_size) {
      fail(in.op, what, " must put ", spec.group_size, " columns in each of ", count,
           " groups, but index ", column, " has a stray ", group);
    }
    places.data<int32_t>()[column] = static_cast<int32_t>(place);
    shuffled |= place != column;
  }
  if (!shuffled || rows == 0) return;

  spec.section_rows = rows;
  validate(in.op, spec);
  parts.places = places;
  parallel_ranges(rows, columns, [&](int64_t begin, int64_t end) {
    std::vector<uint8_t> own(columns);
    const int32_t* to = places.data<int32_t>();
    for (int64_t row = begin; row < end; ++row) {
      uint8_t* codes = parts.codes.data<uint8_t>() + row * columns;
      std::copy_n(codes, columns, own.begin());
      for (int64_t column = 0; column < columns; ++column) codes[to[column]] = own[column];
    }
  });
}

}  // namespace packmul::detail
