// What tests and benchmarks need to look into the GPU back ends.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cuda/backend.h"
#include "cuda/compiler.h"
#include "gpu.h"
#include "gpu/products.h"
#include "names.h"
#include "spec.h"

namespace packmul::bindings {
namespace {

using namespace nb::literals;
namespace gpu = detail::gpu;

/// It has no device, so jobs can be planned on it but not run.
class Planner final : public gpu::Queue {
 public:
  const gpu::Backend& backend() const override { return detail::cuda::backend(); }
  gpu::Trusted& trusted() override { return trusted_; }
  bool has_dense_product() override { return true; }
  void* allocate(int64_t /*bytes*/) override { return nullptr; }
  void run(const gpu::Step& /*step*/) override {}
  void read(void* /*host*/, const void* /*address*/, int64_t /*bytes*/) override {}
  void write(void* /*address*/, const void* /*host*/, int64_t /*bytes*/) override {}
  void check_can_wait(std::string_view /*op*/, std::string_view /*why*/) override {}
  void* fault_word() override { return nullptr; }

 private:
  gpu::Trusted trusted_;
};

/// The name, source and blocks of each launch of `linear`, for a weight in rows of groups.
auto launches_on_hopper(const TensorSpec& spec, int64_t rows, std::string_view dtype_name) {
  constexpr gpu::Processor kH100{132, 228 << 10, true};
  const detail::Geometry& geometry = *spec.geometry();
  const DType dtype = dtype_named(dtype_name);
  Planner planner;
  const gpu::Route route =
      choose_route({&planner.backend(), kH100, &geometry, true, dtype, true, rows, false, true},
                   gpu::forced_route());
  gpu::Job job(planner);
  add_product(job,
              {{nullptr, dtype, {rows, geometry.columns}},
               {&geometry, nullptr},
               true,
               std::nullopt,
               {nullptr, dtype, {rows, geometry.rows}}},
              route);
  std::vector<std::tuple<std::string, std::string, int64_t>> launches;
  for (const gpu::Step& step : job.steps()) {
    if (const auto* launch = std::get_if<gpu::Launch>(&step)) {
      launches.emplace_back(launch->variant.name(), source_of(launch->variant, planner.backend()),
                            launch->blocks);
    }
  }
  return launches;
}

}  // namespace

void bind_gpu_probes(nb::module_& m) {
  m.def("launches_on_hopper", launches_on_hopper, "spec"_a, "rows"_a, "dtype"_a);
  m.def(
      "force_gpu_kernel",
      [](std::string_view name, int rows, int threads, int together, int slices, int64_t panel,
         bool warpgroups) {
        gpu::force_route(
            {gpu::route_named(name), rows, threads, together, slices, panel, !warpgroups});
      },
      "name"_a, "rows"_a = 0, "threads"_a = 0, "together"_a = 0, "slices"_a = 0, "panel"_a = 0,
      "warpgroups"_a = true);
  m.def(
      "compile_cuda",
      [](const std::string& name, const std::string& source, int capability) {
        const std::string image = [&] {
          const nb::gil_scoped_release release;
          return detail::cuda::compile(name, source, capability);
        }();
        return nb::bytes(image.data(), image.size());
      },
      "name"_a, "source"_a, "capability"_a);
}

}  // namespace packmul::bindings
