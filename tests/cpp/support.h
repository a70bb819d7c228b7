#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "format/reference.h"
#include "packmul/packmul.h"
#include "tensor/packed.h"

namespace packmul::test {

inline constexpr std::array kFloatTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};

inline Array from_floats(const std::vector<float>& values, const Shape& shape,
                         DType dtype = DType::kFloat32) {
  Array array(dtype, shape);
  detail::write_floats(array.data(), dtype, {0, array.size()}, values.data());
  return array;
}

inline std::vector<float> to_floats(const ArrayView& array) {
  std::vector<float> values(element_count(array.shape));
  detail::read_floats(array.data, array.dtype, {0, std::ssize(values)}, values.data());
  return values;
}

inline Array gaussian(const Shape& shape, unsigned seed, DType dtype = DType::kFloat32) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(element_count(shape));
  for (float& value : values) value = normal(random);
  return from_floats(values, shape, dtype);
}

/// Bytes of NaN that end at an unmapped page, so that going past them is a crash.
inline std::shared_ptr<std::byte> guarded(int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t length = detail::round_up(bytes, page);
  auto* start = static_cast<std::byte*>(
      mmap(nullptr, length + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::memset(start, 0xFF, length);
  mprotect(start + length, page, PROT_NONE);
  return {start + length - bytes, [=](std::byte*) { munmap(start, length + page); }};
}

struct GuardedArray {
  GuardedArray(DType type, const Shape& shape)
      : memory(guarded(element_count(shape) * size_of(type))), out{memory.get(), type, shape} {}

  explicit GuardedArray(const Array& array) : GuardedArray(array.dtype(), array.shape()) {
    detail::copy_bytes(memory.get(), array.data(), array.nbytes());
  }

  ArrayView view() const { return {out.data, out.dtype, out.shape}; }

  std::shared_ptr<std::byte> memory;
  MutableArrayView out;
};

inline QuantizedTensor guarded(const QuantizedTensor& q) {
  const std::shared_ptr<std::byte> bytes = guarded(q.nbytes());
  detail::copy_bytes(bytes.get(), q.packed().at(0), q.nbytes());
  return QuantizedTensor(std::make_shared<detail::Packed>(q.packed().shared_geometry(), bytes));
}

inline bool same_bits(float a, float b) {
  return detail::bits_of(a) == detail::bits_of(b) || (std::isnan(a) && std::isnan(b));
}

inline testing::AssertionResult same_bits(std::span<const float> a, std::span<const float> b) {
  if (a.size() != b.size()) return testing::AssertionFailure() << "the sizes differ";
  for (size_t i = 0; i < a.size(); ++i) {
    if (!same_bits(a[i], b[i])) {
      return testing::AssertionFailure() << a[i] << " is not " << b[i] << " at " << i;
    }
  }
  return testing::AssertionSuccess();
}

inline bool same_bytes(const Array& a, const Array& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape() &&
         std::equal(a.data(), a.data() + a.nbytes(), b.data());
}

inline std::vector<float> values_of(const QuantizedTensor& q) {
  const Array values(DType::kFloat32, q.shape());
  dequantize(q, values.mutable_view());
  return to_floats(values.view());
}

template <class Body>
void for_each_isa(const Body& body) {
  // Under an emulator, this names the one that it is there to test. It must exist.
  const char* only = std::getenv("PACKMUL_TEST_ISA");  // NOLINT(concurrency-mt-unsafe)
  for (const std::string_view isa :
       only != nullptr ? std::vector<std::string_view>{only} : available_isas()) {
    SCOPED_TRACE(isa);
    set_isa(isa);
    body();
  }
  set_isa("");
}

template <class Call>
std::string error_of(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline std::vector<std::string> format_names() {
  std::vector<std::string> names;
  for (const Format& format : formats()) names.push_back(format.name);
  return names;
}

/// A test that runs once for each format.
class EachFormat : public testing::TestWithParam<std::string> {
 public:
  static std::string name(const testing::TestParamInfo<std::string>& info) { return info.param; }

 protected:
  static const Format& format() { return find_format(GetParam()); }

  /// `axis`, unless that is none and the format's scales are coded along rows. Then it is `last`.
  static std::optional<int> usable(std::optional<int> axis, int last = -1) {
    return axis || format().scales.bits == 0 ? axis : last;
  }
};

}  // namespace packmul::test
