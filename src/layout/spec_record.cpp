#include "layout/spec_record.h"

#include <algorithm>

#include "base/check.h"

namespace packmul::detail {

namespace {

// The affine formats have no type of their own for scales.
bool records_scale_dtype(const Spec& spec) {
  return spec.scales.type != spec.format->scales.type && !spec.is_nested();
}

// A key that has only one value, and is otherwise absent.
bool has_mark(const Record& record, const std::string& op, const char* key, const char* value) {
  if (record.has(key) && record.string(key) != value) {
    fail(op, "'", key, "' must be '", value, "', not '", record.string(key), "'");
  }
  return record.has(key);
}

}  // namespace

int64_t layout_version(const Spec& spec) {
  if (spec.format->family >= Family::kGgml || spec.is_ordered()) return 2;
  const bool usual = spec.scales == spec.format->scales || spec.scales.offset == Offset::kFloat;
  return usual || spec.is_nested() ? 1 : 2;
}

RecordWriter spec_record(const Spec& spec) {
  RecordWriter record;
  record.add("version", layout_version(spec))
      .add("format", spec.format->name)
      .add("shape", spec.shape)
      .add("dtype", std::string(name_of(spec.dtype)))
      .add("group_size", spec.group_size)
      .add("axis", spec.axis ? Record::Value(int64_t{*spec.axis}) : Record::Value());
  if (records_scale_dtype(spec))
    record.add("scale_dtype", std::string(name_of(spec.scale_dtype())));
  if (spec.scales.offset == Offset::kZeroPoint) record.add("offsets", std::string("zero_points"));
  if (spec.scales.super_group == kEachRow) record.add("tensor_scale", std::string("by_row"));
  if (spec.is_ordered()) record.add("section_rows", spec.section_rows);
  if (spec.is_nested()) record.add("nested_group_size", spec.scales.super_group);
  if (spec.own_table) record.add("table", std::string("stored"));
  if (spec.own_nested_table) record.add("nested_table", std::string("stored"));
  return record;
}

Spec read_spec(const std::string& op, const ArrayView& text) {
  const Record record(op, text);
  if (const int64_t version = record.integer("version"); version < 1 || version > kLayoutVersion) {
    fail(op, "has version ", version, ", but this packmul reads versions 1 to ", kLayoutVersion,
         "; a newer one may read it");
  }
  std::optional<int> axis;
  if (record.has("axis")) {
    axis = static_cast<int>(std::clamp<int64_t>(record.integer("axis"), INT32_MIN, INT32_MAX));
  }
  Spec spec = make_spec(op, find_format(record.string("format")), record.shape("shape"),
                        record.float_type("dtype"), record.integer("group_size"), axis);
  if (record.has("scale_dtype") || spec.format->scales.type == ScaleType::kLikeTensor) {
    set_scale_dtype(op, spec, record.float_type("scale_dtype"));
  }
  if (record.has("nested_group_size")) nest(op, spec, record.integer("nested_group_size"));
  if (has_mark(record, op, "offsets", "zero_points")) set_zero_points(op, spec);
  if (has_mark(record, op, "tensor_scale", "by_row")) set_row_scales(op, spec);
  if (record.has("section_rows")) spec.section_rows = record.integer("section_rows");
  spec.own_table = has_mark(record, op, "table", "stored");
  spec.own_nested_table = has_mark(record, op, "nested_table", "stored");
  validate(op, spec);
  if (record.integer("version") < layout_version(spec)) {
    fail(op, "has version ", record.integer("version"), ", but describes a tensor of version ",
         layout_version(spec));
  }
  record.refuse_keys_beyond(Record(op, spec_record(spec).finish().view()));
  return spec;
}

}  // namespace packmul::detail
