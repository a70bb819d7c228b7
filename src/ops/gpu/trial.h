// Before a kernel first runs on a device, it is tried there on a small problem and compared with
// the CPU. That catches what no emulator can: a vendor's compiler, a driver, or the hardware.
#pragma once

#include <functional>
#include <random>
#include <string_view>

#include "gpu/decoding.h"
#include "gpu/route.h"
#include "packmul/tensor.h"

namespace packmul::detail::gpu {

// A trial's sizes. Its held matrices have two whole panels and a narrow one.
inline constexpr int64_t kTrialRows = 40;
inline constexpr int64_t kTrialColumns = 640;

/// For `stages`, enough inputs to come round the longest ring again.
inline int64_t trial_depth(const Route& route) {
  return route.kind == Kind::kStages ? (kMostStages + 1) * kStep : kTile + kOctet;
}

class Trial {
 public:
  struct Input {
    Array host;
    ArrayView device;
  };

  struct Weight {
    QuantizedTensor host;
    Resident device;
  };

  /// The CPU fills `expected`, and the job `actual`.
  struct Output {
    MutableArrayView expected;
    MutableArrayView actual;
  };

  explicit Trial(Queue& queue) : job(queue) {}

  Input floats(DType dtype, const Shape& shape);
  Input integers(DType dtype, const std::vector<int64_t>& values) const;
  /// A random tensor that the same kernels would read as `like`, which has 2 or 3 axes or is
  /// stood in for by one of 2. A stack has 3 matrices.
  Weight weight(const Geometry& like, int64_t rows = kTrialRows, int64_t columns = kTrialColumns);
  /// One that fills a block of the route's kernel, and part of another.
  Weight weight(const Geometry& like, const Route& route);

  /// A trial has one. Floats may differ by `tolerance` times the largest; other types not at all.
  Output output(DType dtype, const Shape& shape, float tolerance);

  /// Runs the job, and gives what is wrong with its output, if anything.
  std::string run() const;

  Job job;

 private:
  std::minstd_rand random_;
  Array expected_;
  ArrayView actual_;
  float tolerance_ = 0;
};

/// What rounding may do to a product's results, relative to the largest, given all its types.
float product_tolerance(std::initializer_list<DType> dtypes);

template <class... Particulars>
CodePath code_path(std::string_view op, Particulars... particulars) {
  return {op, {static_cast<int>(particulars)...}};
}

/// Numbers the ways in which a tensor's scales are found, which a trial's weight follows.
inline int arrangement_of(const Geometry& geometry) {
  return (geometry.rows_start_groups ? 0 : 1) + (geometry.group_alignment() < kOctet ? 2 : 0) +
         (geometry.spec.axis == 0 ? 4 : 0);
}

/// Runs `job`. If some of its kernels are new, `prepare` first sets up a trial that uses them all.
void run_once_tried(const CodePath& path, const Job& job,
                    const std::function<void(Trial&)>& prepare);

/// Kernels read whole elements, and sixteen bytes at a time of a packed tensor.
void check_addresses(std::string_view op, std::initializer_list<std::optional<ArrayView>> arrays);
void check_address(std::string_view op, Resident weight);

inline ArrayView readable(const MutableArrayView& array) {
  return {array.data, array.dtype, array.shape};
}

}  // namespace packmul::detail::gpu
