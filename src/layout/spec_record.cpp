#include "layout/spec_record.h"

#include <algorithm>

#include "base/check.h"

namespace packmul::detail {

int64_t layout_version(const Spec& spec) {
  const bool has_float_offsets = spec.scales.offset == Offset::kFloat;
  if (spec.scales == spec.format->scales || has_float_offsets || spec.is_nested()) return 1;
  fail("packmul", "no version of our layout holds the scales of this ", spec.format->name,
       " tensor");
}

RecordWriter spec_record(const Spec& spec) {
  RecordWriter record;
  record.add("version", layout_version(spec))
      .add("format", spec.format->name)
      .add("shape", spec.shape)
      .add("dtype", std::string(name_of(spec.dtype)))
      .add("group_size", spec.group_size)
      .add("axis", spec.axis ? Record::Value(int64_t{*spec.axis}) : Record::Value());
  if (spec.format->has_offset())
    record.add("scale_dtype", std::string(name_of(spec.scale_dtype())));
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
  if (spec.format->has_offset())
    spec.scales.type = scale_type_of(op, record.float_type("scale_dtype"));
  if (record.has("nested_group_size")) nest(op, spec, record.integer("nested_group_size"));
  spec.own_table = record.has("table");
  spec.own_nested_table = record.has("nested_table");
  validate(op, spec);
  for (const char* key : {"table", "nested_table"}) {
    if (record.has(key) && record.string(key) != "stored") {
      fail(op, "'", key, "' must be 'stored', not '", record.string(key), "'");
    }
  }
  record.refuse_keys_beyond(Record(op, spec_record(spec).finish().view()));
  return spec;
}

}  // namespace packmul::detail
