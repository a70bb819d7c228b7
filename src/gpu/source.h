// Making a kernel's source.
#pragma once

#include <cstdint>
#include <set>
#include <sstream>
#include <string>
#include <string_view>

#include "gpu/variant.h"

namespace packmul::detail::gpu {

struct Backend;

class SourceWriter {
 public:
  SourceWriter() { text_.imbue(std::locale::classic()); }

  template <class... Pieces>
  void line(const Pieces&... pieces) {
    (text_ << ... << pieces) << '\n';
  }

  /// Copies a file, with each of ours that it includes, once. The others are the host's, which the
  /// thin layer stands in for. Everything lands in one namespace.
  void include(std::string_view path);

  template <class T>
  void constant(std::string_view name, T value) {
    line("PACKMUL_CONSTANT ", std::is_same_v<T, bool> ? "bool " : "int ", name, " = ",
         static_cast<int64_t>(value), ";");
  }

  /// A constant of an enumeration that the source has included.
  template <class T>
  void constant(std::string_view type, std::string_view name, T value) {
    line("PACKMUL_CONSTANT ", type, " ", name, " = ", type, "(", static_cast<int>(value), ");");
  }

  template <class Entry>
  void table(std::string_view name, int size, const Entry& entry) {
    text_ << "PACKMUL_TABLE uint32_t " << name << "[" << size << "] = {";
    for (int i = 0; i < size; ++i) text_ << (i % 8 == 0 ? "\n  " : " ") << entry(i) << "U,";
    line("};");
  }

  std::string finish() const { return text_.str(); }

 private:
  std::ostringstream text_;
  std::set<std::string, std::less<>> included_;
};

/// A kernel that reads no packed tensor is still compiled for some format.
inline const Format& format_of(const Variant& variant) {
  return variant.format != nullptr ? *variant.format : formats().front();
}

/// One file of ASCII text, with one entry point.
std::string source_of(const Variant& variant, const Backend& backend);

}  // namespace packmul::detail::gpu
