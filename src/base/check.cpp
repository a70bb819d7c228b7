#include "base/check.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "base/memory.h"

namespace packmul::detail {
namespace {

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

void print(std::ostream& stream, DType dtype) { stream << name_of(dtype); }

void print(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t i = 0; i < shape.size(); ++i) stream << (i > 0 ? ", " : "") << shape[i];
  stream << ']';
}

size_t choose(std::string_view op, std::string_view what, std::string_view name,
              std::span<const std::string_view> choices) {
  const std::string wanted = lowercase(name);
  const auto found = std::find(choices.begin(), choices.end(), wanted);
  if (found != choices.end()) return static_cast<size_t>(found - choices.begin());

  std::string list;
  std::string hint;
  size_t nearest = 3;  // anything further away is not a typo
  for (const std::string_view choice : choices) {
    list += concat(list.empty() ? "" : ", ", choice);
    if (const size_t distance = edit_distance(wanted, choice); distance < nearest) {
      nearest = distance;
      hint = concat(" (did you mean '", choice, "'?)");
    }
  }
  fail(op, "unknown ", what, " '", name, "'", hint, "; choose from ", list);
}

void check_float(std::string_view op, std::string_view what, DType dtype) {
  if (!is_float(dtype)) {
    fail<TypeError>(op, what, " must be float32, float16 or bfloat16, not ", dtype);
  }
}

void check_shape(std::string_view op, std::string_view what, const Shape& shape,
                 const Shape& expected) {
  if (shape != expected) fail(op, what, " must have shape ", expected, ", not ", shape);
}

void check_integer(std::string_view op, std::string_view what, DType dtype) {
  if (dtype != DType::kInt32 && dtype != DType::kInt64) {
    fail<TypeError>(op, what, " must be int32 or int64, not ", dtype);
  }
}

std::vector<int64_t> read_integers(std::string_view op, std::string_view what,
                                   const ArrayView& array) {
  check_integer(op, what, array.dtype);
  std::vector<int64_t> values(element_count(array.shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] =
        array.dtype == DType::kInt32 ? load<int32_t>(array.data, i) : load<int64_t>(array.data, i);
  }
  return values;
}

Shape unravel(int64_t flat, const Shape& shape) {
  Shape index(shape.size());
  for (size_t d = shape.size(); d-- > 0;) {
    index[d] = flat % shape[d];
    flat /= shape[d];
  }
  return index;
}

}  // namespace packmul::detail
