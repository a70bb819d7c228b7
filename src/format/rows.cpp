#include "format/rows.h"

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

Parts with_length(std::string_view op, const Parts& parts, int64_t length) {
  const Spec spec = spec_of_rows(op, parts.spec, length);
  return like(parts, spec, Array(DType::kUInt8, spec.shape));
}

// `spec` differs only by axes of length 1.
Parts relabelled(Parts parts, const Spec& spec) {
  parts.spec = spec;
  const auto relabel = [](Array& array, const Shape& shape) {
    array = array.relabel(array.dtype(), shape);
  };
  relabel(parts.codes, spec.shape);
  relabel(parts.scales, spec.numbers(Field::kScales).shape);
  relabel(parts.offsets, spec.numbers(Field::kOffsets).shape);
  relabel(parts.super_scales, spec.numbers(Field::kSuperScales).shape);
  relabel(parts.super_offsets, spec.numbers(Field::kSuperOffsets).shape);
  return parts;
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
  return relabelled(parts, with_leading_axis(parts.spec));
}

Parts without_leading_axis(const Parts& parts) {
  Spec spec = parts.spec;
  if (spec.shape.size() < 2 || spec.shape[0] != 1 || spec.axis == 0) {
    fail("unstack", "shape ", spec.shape, " is not a stack of one with groups of its own");
  }
  spec.shape.erase(spec.shape.begin());
  if (spec.axis) --*spec.axis;
  return relabelled(parts, spec);
}

Parts take_rows(const Parts& parts, std::span<const int64_t> rows) {
  const Parts from = by_row("take_rows", parts);
  Parts taken = with_length("take_rows", from, std::ssize(rows));
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (rows[i] < 0 || rows[i] >= from.spec.shape[0]) {
      fail("take_rows", "row ", rows[i], " is out of range for shape ", from.spec.shape);
    }
    copy_rows(from, rows[i], 1, taken, i);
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
    at += piece.spec.shape[0];
  }
  return whole;
}

void check_joinable(const Heading& a, const Heading& b) {
  constexpr std::string_view kOp = "concatenate";
  if (spec_of_rows(kOp, a.spec, 0) != spec_of_rows(kOp, b.spec, 0)) {
    const auto describe = [](const Spec& spec) {
      return concat(spec.format->name, " of shape ", spec.shape, " from ", spec.dtype,
                    ", in groups of ", spec.group_size, " with ", spec.scale_dtype(), " scales");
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
