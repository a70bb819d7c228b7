#include "cuda/device.h"

#include <array>
#include <memory>
#include <optional>

#include "base/check.h"
#include "cuda/backend.h"
#include "cuda/compiler.h"
#include "gpu/arguments.h"

namespace packmul::detail::cuda {
namespace {

constexpr int kOldestCapability = 80;

const std::optional<Cublas>& cublas() {
  static const auto api = []() -> std::optional<Cublas> {
    try {
      return Cublas{};
    } catch (const DeviceError&) {
      return std::nullopt;  // our own kernels serve, and the plan says so
    }
  }();
  return api;
}

int cublas_type(DType dtype) {
  return dtype == DType::kFloat32   ? kRealFloat32
         : dtype == DType::kFloat16 ? kRealFloat16
                                    : kRealBFloat16;
}

}  // namespace

const Driver& driver() {
  static const Driver api;
  return api;
}

void check(Status status, std::string_view call) {
  if (status == 0) return;
  const char* reason = nullptr;
  if (driver().cuGetErrorString(status, &reason) != 0) reason = "an unknown error";
  fail<DeviceError>("cuda", call, " failed with ", reason, " (", status, ")");
}

Device& Device::at(int index) {
  static std::mutex mutex;
  // They are never destroyed: at exit, the driver may already be gone.
  static auto& devices = *new std::map<int, std::unique_ptr<Device>>;
  const std::scoped_lock lock(mutex);
  const auto found = devices.find(index);
  if (found != devices.end()) return *found->second;
  return *devices.emplace(index, std::unique_ptr<Device>(new Device(index))).first->second;
}

Device::Device(int index) : index_(index) {
  const Driver& api = driver();
  check(api.cuInit(0), "cuInit");
  int count = 0;
  check(api.cuDeviceGetCount(&count), "cuDeviceGetCount");
  if (index < 0 || index >= count) fail("cuda", "there is no device ", index, " among the ", count);
  int device = 0;
  check(api.cuDeviceGet(&device, index), "cuDeviceGet");
  const auto attribute = [&](int which) {
    int value = 0;
    check(api.cuDeviceGetAttribute(&value, which, device), "cuDeviceGetAttribute");
    return value;
  };
  const int major = attribute(kMajorCapability);
  const int minor = attribute(kMinorCapability);
  capability_ = 10 * major + minor;
  processor_ = {attribute(kMultiprocessors), attribute(kSharedBytesEach), capability_ == kHopper};
  if (capability_ < kOldestCapability) {
    fail<DeviceError>("cuda", "packmul needs compute capability 8.0 (Ampere) or later, but device ",
                      index, " has ", major, ".", minor, "; run on the CPU instead");
  }
  check(api.cuDevicePrimaryCtxRetain(&context_, device), "cuDevicePrimaryCtxRetain");
}

void Device::make_fault_word() {
  std::call_once(fault_made_, [this] {
    void* word = nullptr;
    Address address = 0;
    check(driver().cuMemHostAlloc(&word, sizeof(int32_t), kPortableAndMapped), "cuMemHostAlloc");
    check(driver().cuMemHostGetDevicePointer_v2(&address, word, 0), "cuMemHostGetDevicePointer");
    fault_address_ = address;
    fault_ = new (word) int32_t{0};
  });
}

Device::Scope::Scope(const Device& device) {
  check(driver().cuCtxPushCurrent_v2(device.context_), "cuCtxPushCurrent");
}

Device::Scope::~Scope() {
  Handle context = nullptr;
  // It can fail only if the context is already broken, which the next call will report.
  static_cast<void>(driver().cuCtxPopCurrent_v2(&context));
}

void Device::raise_fault() const {
  int32_t* word = fault_;
  if (word == nullptr || __atomic_load_n(word, __ATOMIC_RELAXED) == 0) return;
  const int32_t fault = __atomic_exchange_n(word, 0, __ATOMIC_RELAXED);
  if (fault == 0) return;
  const char* what =
      fault == gpu::kBadGroupSizes
          ? "gmm or tgmm had group_sizes that were negative, or summed to more than its rows"
      : fault == gpu::kBadId ? "embedding had an id outside the table"
                             : "fake_quantize had a group whose scale overflows its type";
  fail(concat("cuda:", index_), "an earlier ", what, ", and gave NaN there");
}

Handle Device::function(const gpu::Variant& variant) {
  const std::scoped_lock lock(functions_mutex_);
  const auto found = functions_.find(variant);
  if (found != functions_.end()) return found->second;
  const std::string name = variant.name();
  const std::string image = compile(name, source_of(variant, backend()), capability_);
  Handle module = nullptr;
  Handle function = nullptr;
  check(driver().cuModuleLoadData(&module, image.c_str()), "loading " + name);
  check(driver().cuModuleGetFunction(&function, module, name.c_str()), "finding " + name);
  if (const int bytes = variant.staging.shared_bytes; bytes > 0) {
    check(driver().cuFuncSetAttribute(function, kMostDynamicSharedBytes, bytes),
          "preparing " + name);
  }
  return functions_[variant] = function;
}

void Device::launch(Handle function, const gpu::Launch& launch, const void* const* buffers,
                    Handle stream) const {
  // The driver takes the address of each argument, and only reads it.
  std::array<const void*, kMostBuffers + 1> arguments{launch.arguments.data()};
  for (size_t i = 0; i < launch.buffers.size(); ++i) {
    arguments.at(i + 1) = static_cast<const void*>(&buffers[i]);
  }
  LaunchAttribute early{kMayStartEarly, {1}};
  const LaunchConfig config{
      .blocks = {static_cast<unsigned>(launch.blocks), 1, 1},
      .threads = {static_cast<unsigned>(backend().threads(launch.variant)), 1, 1},
      .shared_bytes = static_cast<unsigned>(launch.variant.staging.shared_bytes),
      .stream = stream,
      .attributes = &early,
      .attribute_count = capability_ >= kHopper && backend()[launch.variant.kind].starts_early};
  const Status status = driver().cuLaunchKernelEx(
      &config, function, const_cast<void**>(arguments.data()), nullptr);  // NOLINT(*-const-cast)
  if (status != 0) check(status, "launching " + launch.variant.name());
}

bool Device::has_cublas() { return cublas().has_value(); }

void Device::multiply(const gpu::DenseProduct& product, Handle stream, void* workspace) {
  const Cublas& api = cublas().value();  // NOLINT(bugprone-unchecked-optional-access): planned so
  const auto succeed = [&](Status status, std::string_view call) {
    if (status != 0)
      fail<DeviceError>("cuda", call, " failed with ", api.cublasGetStatusString(status));
  };
  // The handle is our own, since PyTorch's may allow TF32.
  const std::scoped_lock lock(cublas_mutex_);
  if (cublas_ == nullptr) succeed(api.cublasCreate_v2(&cublas_), "cublasCreate");
  succeed(api.cublasSetMathMode(cublas_, kNoNarrowReductions), "cublasSetMathMode");
  succeed(api.cublasSetStream_v2(cublas_, stream), "cublasSetStream");
  succeed(api.cublasSetWorkspace_v2(cublas_, workspace, kWorkspaceBytes), "cublasSetWorkspace");

  // cuBLAS is column-major, so it makes the transpose: weights times activations.
  const auto outputs = static_cast<int>(product.outputs);
  const auto depth = static_cast<int>(product.depth);
  const int type = cublas_type(product.variant.dtype);
  const float one = 1;
  const float zero = 0;
  succeed(
      api.cublasGemmEx(cublas_, product.across ? kAsItIs : kTransposed, kAsItIs, outputs,
                       static_cast<int>(product.rows), depth, &one, product.weights, type,
                       product.across ? outputs : depth, product.x, type, depth, &zero, product.out,
                       cublas_type(product.out_dtype), static_cast<int>(product.out_stride),
                       kComputeFloat32, kDefaultAlgorithm),
      "cublasGemmEx");
}

}  // namespace packmul::detail::cuda
