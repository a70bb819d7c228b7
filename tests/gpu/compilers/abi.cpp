// Compiles only if src/cuda/api.h agrees with NVIDIA's headers.
#if __has_include(<cublas_v2.h>) && __has_include(<nvrtc.h>)

#include <cublas_v2.h>
#include <cuda.h>
#include <nvrtc.h>

#include <type_traits>

#include "cuda/api.h"

namespace {

using namespace packmul::detail::cuda;  // NOLINT(*-using-namespace)

// Types are passed alike if they differ only in which enumeration or opaque handle they name.
template <class T>
struct Plain {
  using Type =
      std::conditional_t<std::is_enum_v<T>, int, std::conditional_t<std::is_class_v<T>, void, T>>;
};
template <class T>
struct Plain<const T> {
  using Type = const typename Plain<T>::Type;
};
template <class T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};
template <class Result, class... Parameters>
struct Plain<Result (*)(Parameters...)> {
  using Type = typename Plain<Result>::Type (*)(typename Plain<Parameters>::Type...);
};

template <class Ours, class Theirs>
constexpr bool kAlike = std::is_same_v<Ours, typename Plain<Theirs>::Type>;

#define SAME(Api, name) static_assert(kAlike<decltype(Api::name), decltype(&::name)>)

SAME(Driver, cuInit);
SAME(Driver, cuGetErrorString);
SAME(Driver, cuDeviceGetCount);
SAME(Driver, cuDeviceGet);
SAME(Driver, cuDeviceGetAttribute);
SAME(Driver, cuDevicePrimaryCtxRetain);
SAME(Driver, cuCtxPushCurrent_v2);
SAME(Driver, cuCtxPopCurrent_v2);
SAME(Driver, cuModuleLoadData);
SAME(Driver, cuModuleGetFunction);
SAME(Driver, cuFuncSetAttribute);
static_assert(
    kAlike<Plain<decltype(Driver::cuLaunchKernelEx)>::Type, decltype(&::cuLaunchKernelEx)>);
SAME(Driver, cuStreamSynchronize);
SAME(Driver, cuStreamIsCapturing);
SAME(Driver, cuMemAlloc_v2);
SAME(Driver, cuMemFree_v2);
SAME(Driver, cuMemAllocAsync);
SAME(Driver, cuMemFreeAsync);
SAME(Driver, cuMemHostAlloc);
SAME(Driver, cuMemHostGetDevicePointer_v2);
SAME(Driver, cuMemsetD8Async);
SAME(Driver, cuMemcpyDtoHAsync_v2);
SAME(Driver, cuMemcpyHtoDAsync_v2);
SAME(Nvrtc, nvrtcGetErrorString);
SAME(Nvrtc, nvrtcVersion);
SAME(Nvrtc, nvrtcGetNumSupportedArchs);
SAME(Nvrtc, nvrtcGetSupportedArchs);
SAME(Nvrtc, nvrtcCreateProgram);
SAME(Nvrtc, nvrtcDestroyProgram);
SAME(Nvrtc, nvrtcCompileProgram);
SAME(Nvrtc, nvrtcGetProgramLogSize);
SAME(Nvrtc, nvrtcGetProgramLog);
SAME(Nvrtc, nvrtcGetCUBINSize);
SAME(Nvrtc, nvrtcGetCUBIN);
SAME(Nvrtc, nvrtcGetPTXSize);
SAME(Nvrtc, nvrtcGetPTX);
SAME(Cublas, cublasGetStatusString);
SAME(Cublas, cublasCreate_v2);
SAME(Cublas, cublasSetMathMode);
SAME(Cublas, cublasSetStream_v2);
SAME(Cublas, cublasSetWorkspace_v2);

// C++ has a second overload of this one.
using Gemm = cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                                const void*, const void*, cudaDataType, int, const void*,
                                cudaDataType, int, const void*, void*, cudaDataType, int,
                                cublasComputeType_t, cublasGemmAlgo_t);
static_assert(kAlike<decltype(Cublas::cublasGemmEx), decltype(static_cast<Gemm>(&::cublasGemmEx))>);

static_assert(kMajorCapability == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kMinorCapability == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kMultiprocessors == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kSharedBytesEach == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
static_assert(kMostDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kPortableAndMapped == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
static_assert(kNotCapturing == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kMayStartEarly == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchConfig, threads) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));
static_assert(kAsItIs == CUBLAS_OP_N);
static_assert(kTransposed == CUBLAS_OP_T);
static_assert(kRealFloat32 == CUDA_R_32F);
static_assert(kRealFloat16 == CUDA_R_16F);
static_assert(kRealBFloat16 == CUDA_R_16BF);
static_assert(kComputeFloat32 == CUBLAS_COMPUTE_32F);
static_assert(kDefaultAlgorithm == CUBLAS_GEMM_DEFAULT);
static_assert(kNoNarrowReductions == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);

}  // namespace

#endif
