// A libFuzzer target for the layout importers. Random bytes would never get past the names, so an
// input is a recipe: export a real tensor, damage it, and import that. The result must be refused
// with an `Error`, or be a tensor that every operation can use.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <span>
#include <vector>

#include "packmul/packmul.h"

namespace packmul::test {
namespace {

class Recipe {
 public:
  explicit Recipe(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  bool done() const { return bytes_.empty(); }

  std::span<const uint8_t> take(size_t most) {
    const std::span<const uint8_t> taken = bytes_.first(std::min(most, bytes_.size()));
    bytes_ = bytes_.subspan(taken.size());
    return taken;
  }

  size_t below(size_t limit) { return done() ? 0 : take(1)[0] % limit; }

  /// Mostly small, sometimes a power of two or near one, of either sign.
  int64_t length() {
    const auto code = static_cast<int64_t>(below(256));
    if (code < 128) return code;
    const int64_t large = (int64_t{1} << code % 63) + static_cast<int64_t>(below(3)) - 1;
    return code < 248 ? large : -large;
  }

  Shape shape() {
    Shape lengths(below(5));
    for (int64_t& each : lengths) each = length();
    return lengths;
  }

  template <class Choices>
  auto& among(Choices& choices) {
    return *std::next(choices.begin(), static_cast<ptrdiff_t>(below(choices.size())));
  }

 private:
  std::span<const uint8_t> bytes_;
};

QuantizedTensor any_tensor(Recipe& recipe) {
  const auto all = formats();
  const Format& format = recipe.among(all);
  Shape shape(1 + recipe.below(3), 1 + static_cast<int64_t>(recipe.below(3)));
  if (recipe.below(2) == 0) shape = {32, 0};  // as the layouts of whole words need
  shape.back() = recipe.below(2) == 0 ? 256 : static_cast<int64_t>(recipe.below(70));
  std::vector<float> values(element_count(shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 13) - 5;
  QuantizeOptions options{.double_quant =
                              format.family == Family::kCodebook && recipe.below(2) == 1};
  if (const size_t power = recipe.below(9); power > 0)
    options.group_size = power == 8 ? kWholeRow : 1 << power;
  if (recipe.below(3) == 1) options.axis.reset();
  options.zero_point = format.family == Family::kAffine && recipe.below(2) == 1;
  return quantize({values.data(), DType::kFloat32, shape}, format.name, options);
}

void damage(Recipe& recipe, Tensors& tensors) {
  const std::string name = recipe.among(tensors).first;
  const Array old = tensors.at(name);
  std::vector<uint8_t> bytes(old.data<uint8_t>(), old.data<uint8_t>() + old.nbytes());
  DType dtype = old.dtype();
  Shape shape = old.shape();
  switch (recipe.below(6)) {
    case 0: tensors.erase(name); return;
    case 1: tensors[name] = recipe.among(tensors).second; return;
    case 2: dtype = static_cast<DType>(recipe.below(9)); break;
    case 3: shape = recipe.shape(); break;
    default: {  // which is how JSON is edited
      const auto start = bytes.begin() + static_cast<ptrdiff_t>(recipe.below(bytes.size() + 1));
      const auto end =
          start + std::min(static_cast<ptrdiff_t>(recipe.below(16)), bytes.end() - start);
      const std::span<const uint8_t> added = recipe.take(recipe.below(32));
      bytes.insert(bytes.erase(start, end), added.begin(), added.end());
      if (shape.size() == 1 && dtype == DType::kUInt8) shape[0] = std::ssize(bytes);
    }
  }
  if (element_count(shape) > 1 << 15) return;
  bytes.resize(element_count(shape) * size_of(dtype));
  tensors[name] = Array({bytes.data(), dtype, shape});
}

ImportOptions any_options(Recipe& recipe, const QuantizedTensor& q) {
  const auto all = formats();
  ImportOptions options{q.format().name, q.group_size(), q.shape()};
  for (size_t changes = recipe.below(4); changes > 0; --changes) {
    switch (recipe.below(8)) {
      case 0: options.format.clear(); break;
      case 1: options.format = recipe.among(all).name; break;
      case 2: options.group_size.reset(); break;
      case 3: options.group_size = recipe.length(); break;
      case 4: options.shape.reset(); break;
      case 5: options.shape = recipe.shape(); break;
      case 6: options.group_rows = recipe.length(); break;
      default: options.dtype = static_cast<DType>(recipe.below(9));
    }
  }
  return options;
}

TensorViews views_of(const Tensors& tensors) {
  TensorViews views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  return views;
}

// An exception from here is a failure.
void use(const QuantizedTensor& q) {
  dequantize(q, Array(DType::kFloat32, q.shape()).mutable_view());
  q.scales();
  const Array codes = q.codes();
  const Array again = from_tensors("packmul", views_of(to_tensors(q, "packmul"))).codes();
  if (!std::equal(codes.data(), codes.data() + codes.nbytes(), again.data())) std::abort();
  if (q.shape().size() != 2 || codes.size() == 0) return;
  const std::vector<float> x(q.shape()[1], 1);
  for (const Precision precision : {Precision::kExact, Precision::kFast}) {
    linear({x.data(), DType::kFloat32, {q.shape()[1]}}, q,
           Array(DType::kFloat32, {q.shape()[0]}).mutable_view(), std::nullopt, precision);
  }
}

std::optional<QuantizedTensor> damaged_import(Recipe& recipe) try {
  const QuantizedTensor q = any_tensor(recipe);
  const auto names = layouts();
  std::string_view layout = recipe.among(names);
  const bool swizzled = layout == "torchao" && recipe.below(2) == 1;
  Tensors tensors = to_tensors(q, layout, {swizzled});
  if (const auto found = tensors.find("g_idx"); found != tensors.end() && recipe.below(2) == 1) {
    const std::span groups(found->second.data<int32_t>(), found->second.size());
    std::reverse(groups.begin(), groups.end());
    if (recipe.below(2) == 1) {  // act-order is then damaged in another layout
      const ImportOptions own{q.format().name, q.group_size()};
      const QuantizedTensor moved = from_tensors(layout, views_of(tensors), own);
      layout = recipe.among(names);
      tensors = to_tensors(moved, layout);
    }
  }
  ImportOptions options = any_options(recipe, q);
  options.swizzled_scales = swizzled;
  while (!recipe.done() && !tensors.empty()) damage(recipe, tensors);
  return from_tensors(layout, views_of(tensors), options);
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace
}  // namespace packmul::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  packmul::set_num_threads(1);
  packmul::test::Recipe recipe({data, size});
  if (const auto q = packmul::test::damaged_import(recipe)) packmul::test::use(*q);
  return 0;
}
