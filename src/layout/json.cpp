#include "layout/json.h"

#include <array>
#include <charconv>
#include <cmath>
#include <sstream>
#include <utility>

#include "base/check.h"

namespace packmul::detail {
namespace {

constexpr int64_t kLongestRecord = 1 << 16;

class Parser {
 public:
  Parser(std::string_view op, std::string_view text) : op_(op), text_(text) {}

  // Reads `open item, item ... close`.
  template <class Item>
  void sequence(char open, char close, const Item& item) {
    expect(open);
    if (accept(close)) return;
    item();
    while (accept(',')) item();
    expect(close);
  }

  std::string string() {
    expect('"');
    const std::string_view content =
        take_while([](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; });
    if (at_ == text_.size() || text_[at_] != '"') refuse("a plain ASCII string");
    ++at_;
    return std::string(content);
  }

  Record::Value value() {
    if (peek() == '"') return string();
    if (peek() != '[') return scalar();
    Shape list;
    sequence('[', ']', [&] {
      const Record::Value item = scalar();
      if (!std::holds_alternative<int64_t>(item)) refuse("a 64-bit integer");
      list.push_back(std::get<int64_t>(item));
    });
    return list;
  }

  void expect(char c) {
    if (!accept(c)) refuse(concat('\'', c, '\''));
  }

  void expect_end() {
    peek();
    if (at_ < text_.size()) refuse("the end");
  }

 private:
  template <class Test>
  std::string_view take_while(const Test& test) {
    const size_t start = at_;
    while (at_ < text_.size() && test(text_[at_])) ++at_;
    return text_.substr(start, at_ - start);
  }

  static bool is_space(char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; }

  char peek() {
    take_while(is_space);
    return at_ < text_.size() ? text_[at_] : '\0';
  }

  bool accept(char c) {
    const bool found = peek() == c;
    if (found) ++at_;
    return found;
  }

  Record::Value scalar() {
    peek();
    const std::string word(
        take_while([](char c) { return !is_space(c) && c != ',' && c != ']' && c != '}'; }));
    if (word == "null") return {};
    int64_t integer = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), integer);
    if (error == std::errc{} && end == word.data() + word.size()) return integer;
    std::istringstream stream(word);
    stream.imbue(std::locale::classic());
    double number = 0;
    if (!(stream >> number) || !stream.eof()) refuse("a number");
    return number;
  }

  [[noreturn]] void refuse(std::string_view wanted) const {
    fail(op_, "malformed JSON: expected ", wanted, " at byte ", at_);
  }

  std::string_view op_;
  std::string_view text_;
  size_t at_ = 0;
};

// The shortest digits that read back as the same double, with an exponent only far from 1.
std::string python_repr(double value) {
  const double size = std::abs(value);
  const bool plain = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 64> buffer{};
  const auto result =
      std::to_chars(buffer.data(), buffer.data() + buffer.size(), value,
                    plain ? std::chars_format::fixed : std::chars_format::scientific);
  const std::string text(buffer.data(), result.ptr);
  return plain && text.find('.') == std::string::npos ? text + ".0" : text;
}

}  // namespace

Record::Record(std::string op, const ArrayView& text) : op_(std::move(op)) {
  const int64_t length = element_count(text.shape);
  if (text.dtype != DType::kUInt8 || length > kLongestRecord) {
    fail(op_, "must be JSON in at most ", kLongestRecord, " uint8s, not ", text.dtype, text.shape);
  }
  Parser parser(op_, {static_cast<const char*>(text.data), static_cast<size_t>(length)});
  parser.sequence('{', '}', [&] {
    const std::string key = parser.string();
    parser.expect(':');
    values_[key] = parser.value();
  });
  parser.expect_end();
}

template <class T>
const T& Record::get(std::string_view key, std::string_view kind) const {
  const auto found = values_.find(key);
  const T* value = found == values_.end() ? nullptr : std::get_if<T>(&found->second);
  if (value == nullptr) fail(op_, "\"", key, "\" must be present, and ", kind);
  return *value;
}

bool Record::has(std::string_view key) const {
  const auto found = values_.find(key);
  return found != values_.end() && found->second.index() != 0;
}

void Record::refuse_keys_beyond(const Record& known) const {
  for (const auto& [key, value] : values_) {
    if (!known.values_.contains(key)) {
      fail(op_, "has the key '", key,
           "', which does not belong there; a newer packmul may read it");
    }
  }
}

const std::string& Record::string(std::string_view key) const {
  return get<std::string>(key, "a string");
}

int64_t Record::integer(std::string_view key) const { return get<int64_t>(key, "an integer"); }

double Record::number(std::string_view key) const {
  const bool whole = has(key) && std::holds_alternative<int64_t>(values_.find(key)->second);
  return whole ? static_cast<double>(integer(key)) : get<double>(key, "a number");
}

const Shape& Record::shape(std::string_view key) const {
  return get<Shape>(key, "a list of integers");
}

DType Record::float_type(std::string_view key) const {
  constexpr std::array kTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  const std::array names{name_of(kTypes[0]), name_of(kTypes[1]), name_of(kTypes[2])};
  return kTypes.at(choose(op_, key, string(key), names));
}

RecordWriter& RecordWriter::add(std::string_view key, const Record::Value& value) {
  struct Spell {
    std::string operator()(std::monostate) const { return "null"; }
    std::string operator()(const std::string& text) const { return concat('"', text, '"'); }
    std::string operator()(int64_t integer) const { return concat(integer); }
    std::string operator()(double number) const { return python_repr(number); }
    std::string operator()(const Shape& list) const { return concat(list); }
  };
  text_ += concat(text_.empty() ? "" : ", ", '"', key, "\": ", std::visit(Spell{}, value));
  return *this;
}

Array RecordWriter::finish() const {
  const std::string text = concat('{', text_, '}');
  return Array(ArrayView{text.data(), DType::kUInt8, {std::ssize(text)}});
}

}  // namespace packmul::detail
