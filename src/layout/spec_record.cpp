#include "layout/spec_record.h"

#include <algorithm>

#include "base/check.h"

namespace packmul::detail {

RecordWriter spec_record(const Spec& spec) {
  RecordWriter record;
  record.add("version", kLayoutVersion)
      .add("format", spec.format->name)
      .add("shape", spec.shape)
      .add("dtype", std::string(name_of(spec.dtype)))
      .add("group_size", spec.group_size)
      .add("axis", spec.axis ? Record::Value(int64_t{*spec.axis}) : Record::Value());
  if (spec.format->has_offset()) record.add("scale_dtype", std::string(name_of(spec.scale_dtype)));
  if (spec.nested_group_size > 0) record.add("nested_group_size", spec.nested_group_size);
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
  if (spec.format->has_offset()) spec.scale_dtype = record.float_type("scale_dtype");
  if (record.has("nested_group_size")) {
    spec.nested_group_size = record.integer("nested_group_size");
    spec.scale_dtype = DType::kUInt8;
  }
  spec.own_table = record.has("table");
  spec.own_nested_table = record.has("nested_table");
  validate(op, spec);
  return spec;
}

}  // namespace packmul::detail
