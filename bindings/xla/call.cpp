#include "call.h"

#include <algorithm>
#include <map>

#include "base/check.h"
#include "base/memory.h"

namespace packmul::bindings::xla {
namespace {

using detail::fail;

DType dtype_of(Type type) {
  switch (type) {
    case Type::kS8: return DType::kInt8;
    case Type::kS32: return DType::kInt32;
    case Type::kS64: return DType::kInt64;
    case Type::kF16: return DType::kFloat16;
    case Type::kF32: return DType::kFloat32;
    case Type::kBF16: return DType::kBFloat16;
  }
  fail<TypeError>("packmul", "can't use an array of XLA's type ", static_cast<int>(type));
}

}  // namespace

Call::Call(const Frame& frame) : frame_(frame) {
  const int64_t rank = integer("rank").value_or(-1);
  if (frame.results.count != 1 || rank < 0 || rank > frame.results.buffers[0]->rank) {
    fail("packmul", "XLA's call must have one result, and its rank as an attribute");
  }
  const Buffer& result = *frame.results.buffers[0];
  mapped_.assign(result.shape, result.shape + result.rank - rank);
  for (int64_t i = 0; i < frame.operands.count; ++i) {
    const Buffer& each = operand(i);
    if (each.rank < std::ssize(mapped_) ||
        !std::equal(
            mapped_.begin(), mapped_.end(), each.shape,
            [](int64_t length, int64_t own) { return own == length || own == 1; })) {
      fail("packmul", "operand ", i, " of XLA's call is not mapped over ", mapped_);
    }
  }
}

std::optional<ArrayView> Call::find(std::string_view name) const {
  const auto at = position(name);
  if (!at) return std::nullopt;
  MutableArrayView found = view(operand(*at));
  return ArrayView{found.data, found.dtype, std::move(found.shape)};
}

ArrayView Call::operator[](std::string_view name) const {
  std::optional<ArrayView> found = find(name);
  if (!found) fail("packmul", "XLA's call has no operand ", name);
  return std::move(*found);
}

std::string Call::text(std::string_view name) const {
  const auto* found = static_cast<const Text*>(attribute(name, AttributeKind::kString));
  return found != nullptr ? std::string(found->data, found->size) : std::string();
}

std::optional<int64_t> Call::integer(std::string_view name) const {
  const void* value = scalar(name, Type::kS64);
  return value != nullptr ? std::optional(detail::load<int64_t>(value)) : std::nullopt;
}

std::optional<float> Call::real(std::string_view name) const {
  const void* value = scalar(name, Type::kF32);
  return value != nullptr ? std::optional(detail::load<float>(value)) : std::nullopt;
}

TensorSpec Call::spec() const {
  constexpr size_t kMostKnown = 1024;
  thread_local std::map<std::string, TensorSpec> known;
  if (known.size() > kMostKnown) known.clear();
  const std::string record = text("spec");
  return known.try_emplace(record, record).first->second;
}

const void* Call::attribute(std::string_view name, AttributeKind kind) const {
  const Attributes& all = frame_.attributes;
  for (int64_t i = 0; i < all.count; ++i) {
    if (std::string_view(all.names[i]->data, all.names[i]->size) != name) continue;
    if (all.kinds[i] != kind) fail("packmul", "XLA's call has the wrong kind of ", name);
    return all.values[i];
  }
  return nullptr;
}

const void* Call::scalar(std::string_view name, Type type) const {
  const auto* found = static_cast<const Scalar*>(attribute(name, AttributeKind::kScalar));
  if (found == nullptr) return nullptr;
  if (found->type != type) fail("packmul", "XLA's call has the wrong type of ", name);
  return found->value;
}

std::optional<int64_t> Call::position(std::string_view name) const {
  return integer(std::string("at_").append(name));
}

const Buffer& Call::operand(int64_t position) const {
  if (position < 0 || position >= frame_.operands.count) {
    fail("packmul", "XLA's call has no operand ", position);
  }
  return *frame_.operands.buffers[position];
}

bool Call::only_maps(std::string_view name) const {
  const auto own = position(name);
  for (int64_t i = 0; own && i < frame_.operands.count; ++i) {
    const Shape lengths(operand(i).shape, operand(i).shape + mapped_.size());
    if (i == *own ? lengths != mapped_ : element_count(lengths) != 1) return false;
  }
  return own.has_value();
}

MutableArrayView Call::view(const Buffer& buffer) const {
  const bool whole =
      whole_ != nullptr && (&buffer == whole_ || &buffer == frame_.results.buffers[0]);
  const int64_t skipped = whole ? 0 : std::ssize(mapped_);
  MutableArrayView view{buffer.data, dtype_of(buffer.type),
                        Shape(buffer.shape + skipped, buffer.shape + buffer.rank)};
  int64_t first = 0;
  int64_t stride = element_count(view.shape);
  for (int64_t axis = skipped - 1, rest = index_; axis >= 0 && rest > 0; rest /= mapped_[axis--]) {
    first += rest % buffer.shape[axis] * stride;
    stride *= buffer.shape[axis];
  }
  view.data = static_cast<std::byte*>(view.data) + first * size_of(view.dtype);
  return view;
}

}  // namespace packmul::bindings::xla
