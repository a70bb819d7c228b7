#include "format/rows.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "base/check.h"

namespace packmul::detail {
namespace {

int64_t elements_in_row(const Spec& spec) {
  return element_count({spec.shape.begin() + 1, spec.shape.end()});
}

std::array<Array, 1 + kFields.size()> arrays_of(const Parts& parts) {
  return {parts.codes, parts.scales, parts.offsets, parts.super_scales, parts.super_offsets};
}

// Uninitialized, but for what a tensor has only one of.
Parts like(const Parts& parts, const Spec& spec, Array codes) {
  Parts made(spec, std::move(codes));
  made.constants = parts.constants;
  made.constants.nested_offset = spec.is_nested() ? parts.constants.nested_offset : 0;
  made.table = parts.table;
  if (spec.is_nested()) made.nested_table = parts.nested_table;
  if (made.places.shape() == parts.places.shape()) {
    copy_bytes(made.places.data(), parts.places.data(), made.places.nbytes());
  }
  return made;
}

// The same values, under `spec_of_rows`. Every array is then so many bytes for each row.
Parts by_row(std::string_view op, const Parts& parts) {
  const Spec spec = spec_of_rows(op, parts.spec, parts.spec.shape[0]);
  if (spec == parts.spec) return parts;
  Parts plain = like(parts, spec, parts.codes);
  const int64_t repeats = parts.spec.group_size / spec.group_size;
  const auto repeat = [&](const Array& from, const Array& to) {
    const int64_t bytes = size_of(to.dtype());
    for (int64_t i = 0, count = to.size(); i < count; ++i) {
      std::memcpy(to.data() + i * bytes, from.data() + i / repeats * bytes, bytes);
    }
  };
  repeat(parts.spec.is_nested() ? decode_all(parts, &Scaling::scale) : parts.scales, plain.scales);
  repeat(parts.offsets, plain.offsets);
  return plain;
}

// Both are `by_row`, and alike.
void copy_rows(const Parts& from, int64_t first, int64_t count, const Parts& to, int64_t at) {
  if (count == 0) return;
  const auto sources = arrays_of(from);
  const auto targets = arrays_of(to);
  for (size_t i = 0; i < sources.size(); ++i) {
    const int64_t bytes = sources[i].nbytes() / from.spec.shape[0];
    copy_bytes(targets[i].data() + at * bytes, sources[i].data() + first * bytes, count * bytes);
  }
}

// The orders that go with `count` indices of the first axis, which are whole sections.
void copy_places(const Parts& from, int64_t first, int64_t count, const Parts& to, int64_t at) {
  if (count == 0) return;
  const int64_t bytes = from.places.nbytes();
  const int64_t unit = from.spec.shape.size() == 2 ? from.spec.section_rows : 1;
  if (bytes == 0) return;
  const int64_t each = bytes / (from.spec.shape[0] / unit);
  copy_bytes(to.places.data() + at / unit * each, from.places.data() + first / unit * each,
             count / unit * each);
}

Parts with_length(std::string_view op, const Parts& parts, int64_t length) {
  const Spec spec = spec_of_rows(op, parts.spec, length);
  return like(parts, spec, Array(DType::kUInt8, spec.shape));
}

// Rows of an ordered matrix keep their order of columns, and so must all be in one.
Parts take_ordered_rows(const Parts& from, std::span<const int64_t> rows) {
  const int64_t bytes = from.spec.shape[1] * int64_t{sizeof(int32_t)};
  const auto order_of = [&](int64_t row) {
    return std::span(from.places.data() + row / from.spec.section_rows * bytes, bytes);
  };
  Spec spec = from.spec;
  spec.shape[0] = spec.section_rows = std::ssize(rows);
  Parts taken = like(from, spec, Array(DType::kUInt8, spec.shape));
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const bool same_section = rows[i] / from.spec.section_rows == rows[0] / from.spec.section_rows;
    const auto own = order_of(rows[i]);
    if (!same_section && !std::equal(own.begin(), own.end(), order_of(rows[0]).begin())) {
      fail("take_rows", "rows ", rows[0], " and ", rows[i], " have different orders of columns");
    }
    copy_rows(from, rows[i], 1, taken, i);
  }
  if (!rows.empty()) copy_bytes(taken.places.data(), order_of(rows[0]).data(), bytes);
  return taken;
}

}  // namespace

Spec spec_of_rows(std::string_view op, const Spec& spec, int64_t length) {
  if (spec.shape.size() < 2 || spec.axis == 0) {
    fail(op, "the rows of this ", spec.format->name, " tensor of shape ", spec.shape,
         " share scales, since its groups run along the first axis");
  }
  Spec rows = spec;
  rows.shape[0] = length;
  if (spec.is_nested()) {
    rows.scales = spec.format->scales;
    rows.own_nested_table = false;
  }
  if (!spec.axis) rows.group_size = std::gcd(spec.group_size, elements_in_row(spec));
  validate(op, rows);
  return rows;
}

Spec with_leading_axis(Spec spec) {
  spec.shape.insert(spec.shape.begin(), 1);
  if (spec.axis) ++*spec.axis;
  validate("stack", spec);
  return spec;
}

Parts with_leading_axis(const Parts& parts) {
  Parts stacked = parts;
  const Spec& spec = stacked.spec = with_leading_axis(parts.spec);
  const auto relabel = [](Array& array, const Shape& shape) {
    array = array.relabel(array.dtype(), shape);
  };
  relabel(stacked.codes, spec.shape);
  relabel(stacked.places, spec.places_shape());
  relabel(stacked.scales, spec.numbers(Field::kScales).shape);
  relabel(stacked.offsets, spec.numbers(Field::kOffsets).shape);
  relabel(stacked.super_scales, spec.numbers(Field::kSuperScales).shape);
  relabel(stacked.super_offsets, spec.numbers(Field::kSuperOffsets).shape);
  return stacked;
}

Spec only_matrix(Spec spec) {
  if (spec.shape.size() != 3 || spec.shape[0] != 1 || spec.axis == 0) {
    fail("unstack", "shape ", spec.shape, " is not a stack of one with groups of its own");
  }
  spec.shape.erase(spec.shape.begin());
  if (spec.axis) --*spec.axis;
  return spec;
}

Parts as_piece(const Parts& parts, bool ordered) {
  Parts piece = parts;
  Spec& spec = piece.spec;
  if (spec.has_tensor_scale() && spec.axis) {
    set_row_scales("stack", spec);
    piece.super_scales = Array(DType::kFloat32, spec.numbers(Field::kSuperScales).shape);
    std::fill_n(piece.super_scales.data<float>(), piece.super_scales.size(),
                parts.constants.tensor_scale);
    piece.constants = {};
  }
  if (ordered && !spec.is_ordered() && spec.shape.size() == 2) {
    spec.section_rows = spec.shape[0];
    piece.places = Array(DType::kInt32, spec.places_shape());
    std::iota(piece.places.data<int32_t>(), piece.places.data<int32_t>() + piece.places.size(), 0);
  }
  validate("stack", spec);
  return piece;
}

Parts take_rows(const Parts& parts, std::span<const int64_t> rows) {
  const Parts from = by_row("take_rows", parts);
  for (const int64_t row : rows) {
    if (row < 0 || row >= from.spec.shape[0]) {
      fail("take_rows", "row ", row, " is out of range for shape ", from.spec.shape);
    }
  }
  if (from.spec.is_ordered() && from.spec.shape.size() == 2) return take_ordered_rows(from, rows);
  Parts taken = with_length("take_rows", from, std::ssize(rows));
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    copy_rows(from, rows[i], 1, taken, i);
    copy_places(from, rows[i], 1, taken, i);
  }
  return taken;
}

Parts concatenate(std::span<const Parts> pieces) {
  const Parts& first = pieces.front();
  int64_t length = 0;
  for (const Parts& piece : pieces) {
    check_joinable({first.spec, first.constants, first.table.data()},
                   {piece.spec, piece.constants, piece.table.data()});
    length += piece.spec.shape[0];
  }
  Parts whole = with_length("concatenate", first, length);
  int64_t at = 0;
  for (const Parts& piece : pieces) {
    copy_rows(by_row("concatenate", piece), 0, piece.spec.shape[0], whole, at);
    copy_places(piece, 0, piece.spec.shape[0], whole, at);
    at += piece.spec.shape[0];
  }
  return whole;
}

void check_joinable(const Heading& a, const Heading& b) {
  constexpr std::string_view kOp = "concatenate";
  const auto but_for_length = [&](const Spec& spec) {
    Spec rows = spec_of_rows(kOp, spec, spec.shape[0]);
    rows.shape[0] = 0;
    return rows;
  };
  if (but_for_length(a.spec) != but_for_length(b.spec)) {
    const auto describe = [](const Spec& spec) {
      return concat(spec.format->name, " of shape ", spec.shape, " from ", spec.dtype,
                    ", in groups of ", spec.group_size, " with ", spec.scale_dtype(), " scales",
                    spec.scales.offset == Offset::kZeroPoint ? " and zero points" : "",
                    spec.is_ordered() ? " in an order of their own" : "");
    };
    fail(kOp, "the pieces are packed differently: ", describe(a.spec), ", and ", describe(b.spec));
  }
  if (bits_of(a.constants.tensor_scale) != bits_of(b.constants.tensor_scale)) {
    fail(kOp, "a tensor has one tensor scale, but the pieces have ", a.constants.tensor_scale,
         " and ", b.constants.tensor_scale);
  }
  if (a.spec.own_table && !std::equal(a.table, a.table + Table().size(), b.table)) {
    fail(kOp, "the pieces came with different tables");
  }
}

}  // namespace packmul::detail
