// The parts of the CUDA driver, NVRTC and cuBLAS that are used, declared as in NVIDIA's headers.
// tests/gpu/compilers/abi.cpp holds these to the real ones.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/library.h"

namespace packmul::detail::cuda {

/// Zero is success, in all three.
using Status = int;
/// A context, stream, module, function, program or cuBLAS handle.
using Handle = void*;
using Address = unsigned long long;

inline constexpr int kMultiprocessors = 16;
inline constexpr int kMajorCapability = 75;
inline constexpr int kMinorCapability = 76;
inline constexpr int kSharedBytesEach = 81;
inline constexpr int kMostDynamicSharedBytes = 8;
inline constexpr unsigned kPortableAndMapped = 0x01 | 0x02;
inline constexpr int kNotCapturing = 0;
/// What NVIDIA calls programmatic dependent launch.
inline constexpr int kMayStartEarly = 6;

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> blocks;
  std::array<unsigned, 3> threads;
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  Library library{"PACKMUL_CUDA_DRIVER", {"libcuda.so.1"}, "install NVIDIA's driver"};

  Status (*cuInit)(unsigned) = library["cuInit"];
  Status (*cuGetErrorString)(Status, const char**) = library["cuGetErrorString"];
  Status (*cuDeviceGetCount)(int*) = library["cuDeviceGetCount"];
  Status (*cuDeviceGet)(int*, int) = library["cuDeviceGet"];
  Status (*cuDeviceGetAttribute)(int*, int, int) = library["cuDeviceGetAttribute"];
  Status (*cuDevicePrimaryCtxRetain)(Handle*, int) = library["cuDevicePrimaryCtxRetain"];
  Status (*cuCtxPushCurrent_v2)(Handle) = library["cuCtxPushCurrent_v2"];
  Status (*cuCtxPopCurrent_v2)(Handle*) = library["cuCtxPopCurrent_v2"];
  Status (*cuModuleLoadData)(Handle*, const void*) = library["cuModuleLoadData"];
  Status (*cuModuleGetFunction)(Handle*, Handle, const char*) = library["cuModuleGetFunction"];
  Status (*cuFuncSetAttribute)(Handle, int, int) = library["cuFuncSetAttribute"];
  Status (*cuLaunchKernelEx)(const LaunchConfig*, Handle, void**,
                             void**) = library["cuLaunchKernelEx"];
  Status (*cuStreamSynchronize)(Handle) = library["cuStreamSynchronize"];
  Status (*cuStreamIsCapturing)(Handle, int*) = library["cuStreamIsCapturing"];
  Status (*cuMemAlloc_v2)(Address*, size_t) = library["cuMemAlloc_v2"];
  Status (*cuMemFree_v2)(Address) = library["cuMemFree_v2"];
  Status (*cuMemAllocAsync)(Address*, size_t, Handle) = library["cuMemAllocAsync"];
  Status (*cuMemFreeAsync)(Address, Handle) = library["cuMemFreeAsync"];
  Status (*cuMemHostAlloc)(void**, size_t, unsigned) = library["cuMemHostAlloc"];
  Status (*cuMemHostGetDevicePointer_v2)(Address*, void*,
                                         unsigned) = library["cuMemHostGetDevicePointer_v2"];
  Status (*cuMemsetD8Async)(Address, unsigned char, size_t, Handle) = library["cuMemsetD8Async"];
  Status (*cuMemcpyDtoHAsync_v2)(void*, Address, size_t, Handle) = library["cuMemcpyDtoHAsync_v2"];
  Status (*cuMemcpyHtoDAsync_v2)(Address, const void*, size_t,
                                 Handle) = library["cuMemcpyHtoDAsync_v2"];
};

struct Nvrtc {
  Library library{"PACKMUL_NVRTC",
                  {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"},
                  "install NVRTC, which comes with PyTorch's CUDA builds"};

  const char* (*nvrtcGetErrorString)(Status) = library["nvrtcGetErrorString"];
  Status (*nvrtcVersion)(int*, int*) = library["nvrtcVersion"];
  Status (*nvrtcGetNumSupportedArchs)(int*) = library["nvrtcGetNumSupportedArchs"];
  Status (*nvrtcGetSupportedArchs)(int*) = library["nvrtcGetSupportedArchs"];
  Status (*nvrtcCreateProgram)(Handle*, const char*, const char*, int, const char* const*,
                               const char* const*) = library["nvrtcCreateProgram"];
  Status (*nvrtcDestroyProgram)(Handle*) = library["nvrtcDestroyProgram"];
  Status (*nvrtcCompileProgram)(Handle, int, const char* const*) = library["nvrtcCompileProgram"];
  Status (*nvrtcGetProgramLogSize)(Handle, size_t*) = library["nvrtcGetProgramLogSize"];
  Status (*nvrtcGetProgramLog)(Handle, char*) = library["nvrtcGetProgramLog"];
  Status (*nvrtcGetCUBINSize)(Handle, size_t*) = library["nvrtcGetCUBINSize"];
  Status (*nvrtcGetCUBIN)(Handle, char*) = library["nvrtcGetCUBIN"];
  Status (*nvrtcGetPTXSize)(Handle, size_t*) = library["nvrtcGetPTXSize"];
  Status (*nvrtcGetPTX)(Handle, char*) = library["nvrtcGetPTX"];
};

inline constexpr int kAsItIs = 0;
inline constexpr int kTransposed = 1;
inline constexpr int kRealFloat32 = 0;
inline constexpr int kRealFloat16 = 2;
inline constexpr int kRealBFloat16 = 14;
inline constexpr int kComputeFloat32 = 68;
inline constexpr int kDefaultAlgorithm = -1;
/// A math mode with no TF32, in which partial sums are not narrowed either.
inline constexpr int kNoNarrowReductions = 16;

struct Cublas {
  Library library{
      "PACKMUL_CUBLAS", {"libcublas.so.13", "libcublas.so.12", "libcublas.so"}, "install cuBLAS"};

  const char* (*cublasGetStatusString)(Status) = library["cublasGetStatusString"];
  Status (*cublasCreate_v2)(Handle*) = library["cublasCreate_v2"];
  Status (*cublasSetMathMode)(Handle, int) = library["cublasSetMathMode"];
  Status (*cublasSetStream_v2)(Handle, Handle) = library["cublasSetStream_v2"];
  Status (*cublasSetWorkspace_v2)(Handle, void*, size_t) = library["cublasSetWorkspace_v2"];
  Status (*cublasGemmEx)(Handle, int, int, int, int, int, const void*, const void*, int, int,
                         const void*, int, int, const void*, void*, int, int, int,
                         int) = library["cublasGemmEx"];
};

}  // namespace packmul::detail::cuda
