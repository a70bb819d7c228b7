// The one-line JSON records that layouts keep beside their tensors: a flat object of strings,
// numbers, nulls and lists of integers. The core has no dependencies, and needs no more than this.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "packmul/array.h"

namespace packmul::detail {

class Record {
 public:
  /// `op` names the record in errors.
  Record(std::string op, const ArrayView& text);

  bool has(std::string_view key) const;  ///< And it is not null.
  /// Throws if it has a key that `known` lacks.
  void refuse_keys_beyond(const Record& known) const;
  const std::string& string(std::string_view key) const;
  int64_t integer(std::string_view key) const;
  double number(std::string_view key) const;
  const Shape& shape(std::string_view key) const;
  DType float_type(std::string_view key) const;

  using Value = std::variant<std::monostate, std::string, int64_t, double, Shape>;

 private:
  template <class T>
  const T& get(std::string_view key, std::string_view kind) const;

  std::string op_;
  std::map<std::string, Value, std::less<>> values_;
};

/// Writes a record exactly as Python's `json.dumps` would.
class RecordWriter {
 public:
  RecordWriter& add(std::string_view key, const Record::Value& value);
  Array finish() const;

 private:
  std::string text_;
};

}  // namespace packmul::detail
