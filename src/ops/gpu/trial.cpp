#include "ops/gpu/trial.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/check.h"
#include "format/random.h"
#include "tensor/packed.h"

namespace packmul::detail::gpu {
namespace {

std::vector<float> as_floats(const Array& array) {
  std::vector<float> values(array.size());
  read_floats(array.data(), array.dtype(), {0, array.size()}, values.data());
  return values;
}

Array random_floats(std::minstd_rand& random, DType dtype, const Shape& shape) {
  Array array(dtype, shape);
  std::vector<float> values(array.size());
  // Sizes change along the way, so that one group's scale is no good for the next.
  float size = 1;
  for (size_t i = 0; i < values.size(); ++i) {
    if (i % 16 == 0) size = static_cast<float>(1 + random() % 8) / 8192;
    values[i] = size * (static_cast<float>(random() % 2001) - 1000);
  }
  write_floats(array.data(), dtype, {0, array.size()}, values.data());
  return array;
}

std::string names_of(const std::vector<Variant>& variants) {
  std::string names;
  for (const Variant& variant : variants) names += (names.empty() ? "" : " with ") + variant.name();
  return names;
}

}  // namespace

Trial::Input Trial::floats(DType dtype, const Shape& shape) {
  const Array array = random_floats(random_, dtype, shape);
  return {array, upload(job.queue(), array.view())};
}

Trial::Input Trial::integers(DType dtype, const std::vector<int64_t>& values) const {
  const Array array(dtype, {std::ssize(values)});
  if (dtype == DType::kInt32) {
    std::copy(values.begin(), values.end(), array.data<int32_t>());
  } else {
    std::copy(values.begin(), values.end(), array.data<int64_t>());
  }
  return {array, upload(job.queue(), array.view())};
}

Trial::Weight Trial::weight(const Geometry& like, int64_t rows, int64_t columns) {
  const Spec& spec = like.spec;
  const int rank = spec.shape.size() == 3 ? 3 : 2;
  const int axis = std::ssize(spec.shape) == rank ? spec.axis.value_or(rank - 1) : 1;
  Shape shape(rank, rows);
  shape[axis] = columns;
  if (rank == 3) shape[0] = 3;

  // Groups of three spans don't divide the row, and so straddle rows if there is no axis.
  const int span = like.group_alignment();
  Spec small = spec;
  small.shape = shape;
  small.group_size = (span >= 16 ? span : 20) * (like.rows_start_groups ? 1 : 3);
  if (spec.axis) small.axis = axis;
  if (spec.is_ordered()) small.section_rows = rows;
  const QuantizedTensor q = pack(random_parts(small, random_));
  const ArrayView bytes{q.packed().at(0), DType::kUInt8, {q.nbytes()}};
  return {q, {&q.packed().geometry(), upload(job.queue(), bytes).data}};
}

Trial::Weight Trial::weight(const Geometry& like, const Route& route) {
  if (route.kind != Kind::kStages) {
    return weight(like, route.kind == Kind::kTiles ? kTile + kOctet : kTrialRows);
  }
  const int64_t outputs = route.staging.threads + kLanes;
  return route.staging.right_across ? weight(like, trial_depth(route), outputs)
                                    : weight(like, outputs, trial_depth(route));
}

Trial::Output Trial::output(DType dtype, const Shape& shape, float tolerance) {
  expected_ = Array(dtype, shape);
  tolerance_ = tolerance;
  // NaN in every float type, so that a result that is never written shows.
  std::memset(expected_.data(), 0xFF, expected_.nbytes());
  actual_ = upload(job.queue(), expected_.view());
  void* address = const_cast<void*>(actual_.data);  // NOLINT(*-const-cast): it is our own scratch
  return {expected_.mutable_view(), {address, dtype, shape}};
}

std::string Trial::run() const {
  job.run();
  const Array actual = download(job.queue(), actual_);
  if (!is_float(actual.dtype())) {
    const std::byte* begin = actual.data();
    const std::byte* end = begin + actual.nbytes();
    const std::byte* wrong = std::mismatch(begin, end, expected_.data()).first;
    return wrong == end ? "" : concat("byte ", wrong - begin, " is not the CPU's");
  }
  const std::vector<float> got = as_floats(actual);
  const std::vector<float> wanted = as_floats(expected_);
  float largest = 0;
  for (const float value : wanted) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < got.size(); ++i) {
    if (!(std::abs(got[i] - wanted[i]) <= tolerance_ * largest)) {
      return concat("at index ", unravel(static_cast<int64_t>(i), actual.shape()), " it gave ",
                    got[i], " where the CPU gives ", wanted[i]);
    }
  }
  return {};
}

float product_tolerance(std::initializer_list<DType> dtypes) {
  // One last place of the result, and as much again for rounded weights.
  float tolerance = 2e-5F;
  for (const DType dtype : dtypes) {
    if (dtype == DType::kFloat16) tolerance = std::max(tolerance, power_of_two(-9));
    if (dtype == DType::kBFloat16) tolerance = std::max(tolerance, power_of_two(-6));
  }
  return tolerance;
}

void run_once_tried(const CodePath& path, const Job& job,
                    const std::function<void(Trial&)>& prepare) {
  const std::string_view op = path.op;
  Queue& queue = job.queue().for_trials();
  if (const std::vector<Variant> untried = job.untrusted(path); !untried.empty()) {
    queue.check_can_wait(op, concat("try ", names_of(untried), ", which has not run before"));
    Trial trial(queue);
    prepare(trial);
    const std::vector<Variant> tried = trial.job.untrusted(path);
    if (const std::string wrong = trial.run(); !wrong.empty()) {
      fail<DeviceError>(op, "the ", queue.backend().name, " kernel ", names_of(untried),
                        " failed its first check: ", wrong,
                        ". Run on the CPU instead, with .to('cpu') or device_map='cpu', and report "
                        "this with the output of `packmul selftest`");
    }
    for (const Variant& variant : tried) queue.trusted().add(variant, path);
    if (const std::vector<Variant> left = job.untrusted(path); !left.empty()) {
      fail<DeviceError>(op, "no check covers the kernel ", names_of(left),
                        ", so it will not be run");
    }
  }
  job.run();
}

void check_addresses(std::string_view op, std::initializer_list<std::optional<ArrayView>> arrays) {
  for (const std::optional<ArrayView>& array : arrays) {
    if (array && reinterpret_cast<uintptr_t>(array->data) % size_of(array->dtype) != 0) {
      fail(op, "on a GPU, an array of ", array->dtype, " must start on a multiple of ",
           size_of(array->dtype), " bytes");
    }
  }
}

void check_address(std::string_view op, Resident weight) {
  if (!is_aligned(weight.bytes))
    fail(op, "on a GPU, a packed weight must start on a multiple of 16 bytes");
}

}  // namespace packmul::detail::gpu
