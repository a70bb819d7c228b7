// Stands in for the CUDA driver, NVRTC and cuBLAS, so that the library's own host code drives the
// emulator. There are two devices, of compute capability 8.0 and 9.0. Device memory is the host's.
//
// It refuses what the real ones would: work outside a context, a kernel from another device's
// context, and waiting for a stream that is being captured. "Compiling" runs build.py, and gives
// the path of a shared library.
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cuda/api.h"
#include "fibers.h"

using namespace packmul::detail::cuda;  // NOLINT(*-using-namespace)

namespace {

// NOLINTNEXTLINE(performance-enum-size): they are returned as they are.
enum : Status {
  kSuccess,
  kInvalidValue,
  kInvalidContext,
  kInvalidHandle,
  kLaunchFailed,
  kCapturing
};

constexpr std::array kReasons{"no error",
                              "invalid argument",
                              "invalid device context",
                              "invalid resource handle",
                              "unspecified launch failure",
                              "operation not permitted when stream is capturing"};

std::array<int, 2> capabilities{80, 90};  // a context is the address of one of these
thread_local std::vector<Handle> contexts;

struct Function {
  Handle context;
  void* library;
  void (*kernel)(void* const*) = nullptr;
  const unsigned long* sizes = nullptr;  // of the arguments, then 0
  unsigned most_shared = 48 << 10;
};

struct Program {
  std::string name;
  std::string source;
  std::string output;
};

struct Blas {
  Handle context;
  Handle stream = nullptr;
};

bool capturing = false;
std::vector<std::function<Status()>> graph;
Handle last_stream = nullptr;

Status queue(Handle stream, const std::function<Status()>& work) {
  if (contexts.empty()) return kInvalidContext;
  last_stream = stream;
  if (!capturing) return work();
  graph.push_back(work);
  return kSuccess;
}

void* pointer(Address address) { return reinterpret_cast<void*>(address); }  // NOLINT(*-int-to-ptr)

float read(const void* array, int type, long index) {
  if (type == kRealFloat32) return static_cast<const float*>(array)[index];
  const unsigned short code = static_cast<const unsigned short*>(array)[index];
  return type == kRealFloat16 ? emulator::from_half(code)
                              : emulator::cast_bits<float>(unsigned{code} << 16);
}

void write(void* array, int type, long index, float value) {
  if (type == kRealFloat32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<unsigned short*>(array)[index] =
        type == kRealFloat16 ? emulator::to_half(value) : emulator::to_brain(value);
  }
}

Status output_size(Handle program, size_t* size) {
  *size = static_cast<Program*>(program)->output.size() + 1;
  return kSuccess;
}

Status output(Handle program, char* to) {
  const std::string& text = static_cast<Program*>(program)->output;
  std::copy_n(text.c_str(), text.size() + 1, to);
  return kSuccess;
}

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe, bugprone-command-processor, readability-non-const-parameter)
extern "C" {

void emulator_capture(bool on) {
  capturing = on;
  if (on) graph.clear();
}

Status emulator_replay() {
  for (const auto& work : graph) {
    if (const Status status = work(); status != kSuccess) return status;
  }
  return kSuccess;
}

Handle emulator_last_stream() { return last_stream; }
size_t emulator_context_depth() { return contexts.size(); }

Status cuInit(unsigned flags) { return flags == 0 ? kSuccess : kInvalidValue; }

Status cuGetErrorString(Status status, const char** text) {
  *text = kReasons.at(status);
  return kSuccess;
}

Status cuDeviceGetCount(int* count) {
  *count = capabilities.size();
  return kSuccess;
}

Status cuDeviceGet(int* device, int index) {
  *device = index;
  return kSuccess;
}

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  const bool hopper = capabilities.at(device) == 90;
  switch (attribute) {
    case kMajorCapability: *value = capabilities.at(device) / 10; break;
    case kMinorCapability: *value = capabilities.at(device) % 10; break;
    case kMultiprocessors: *value = hopper ? 132 : 108; break;
    case kSharedBytesEach: *value = (hopper ? 228 : 164) << 10; break;
    default: return kInvalidValue;
  }
  return kSuccess;
}

Status cuDevicePrimaryCtxRetain(Handle* context, int device) {
  *context = &capabilities.at(device);
  return kSuccess;
}

Status cuCtxPushCurrent_v2(Handle context) {
  contexts.push_back(context);
  return kSuccess;
}

Status cuCtxPopCurrent_v2(Handle* context) {
  if (contexts.empty()) return kInvalidContext;
  *context = contexts.back();
  contexts.pop_back();
  return kSuccess;
}

Status cuModuleLoadData(Handle* module, const void* image) {
  if (contexts.empty()) return kInvalidContext;
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return kInvalidValue;
  *module = new Function{contexts.back(), library};
  return kSuccess;
}

Status cuModuleGetFunction(Handle* function, Handle module, const char* name) {
  auto& found = *static_cast<Function*>(module);
  if (dlsym(found.library, name) == nullptr) return kInvalidValue;
  found.kernel = reinterpret_cast<void (*)(void* const*)>(dlsym(found.library, "emulated_entry"));
  found.sizes = static_cast<const unsigned long*>(dlsym(found.library, "emulated_sizes"));
  *function = module;
  return kSuccess;
}

Status cuFuncSetAttribute(Handle function, int attribute, int value) {
  auto& changed = *static_cast<Function*>(function);
  int each = 0;
  cuDeviceGetAttribute(&each, kSharedBytesEach, changed.context == capabilities.data() ? 0 : 1);
  if (attribute != kMostDynamicSharedBytes || value > each - 1024) return kInvalidValue;
  changed.most_shared = value;
  return kSuccess;
}

Status cuLaunchKernelEx(const LaunchConfig* config, Handle function, void** arguments,
                        void** extra) {
  const auto& launched = *static_cast<Function*>(function);
  const unsigned blocks = config->blocks[0];
  const unsigned threads = config->threads[0];
  const unsigned shared = config->shared_bytes;
  const bool flat = config->blocks == std::array{blocks, 1U, 1U} &&
                    config->threads == std::array{threads, 1U, 1U};
  const bool too_old = config->attribute_count > 0 && launched.context == capabilities.data();
  const bool waits = dlsym(launched.library, "emulated_takes_turn") != nullptr;
  if (launched.context != capabilities.data() && waits != (config->attribute_count > 0))
    return kInvalidValue;
  if (!flat || too_old || shared > launched.most_shared || extra != nullptr) return kInvalidValue;
  if (!contexts.empty() && contexts.back() != launched.context) return kInvalidHandle;
  std::vector<std::vector<char>> copies;
  for (size_t i = 0; launched.sizes[i] != 0; ++i) {
    const auto* bytes = static_cast<const char*>(arguments[i]);
    copies.emplace_back(bytes, bytes + launched.sizes[i]);
  }
  return queue(config->stream, [=]() mutable {
    std::vector<void*> addresses;
    addresses.reserve(copies.size());
    for (std::vector<char>& copy : copies) addresses.push_back(copy.data());
    const char* error =
        emulator::run_grid(blocks, threads, launched.kernel, addresses.data(), shared);
    if (error != nullptr) std::fprintf(stderr, "emulator: %s\n", error);
    return error == nullptr ? kSuccess : kLaunchFailed;
  });
}

Status cuStreamSynchronize(Handle stream) {
  return capturing ? kCapturing : queue(stream, [] { return kSuccess; });
}

Status cuStreamIsCapturing(Handle /*stream*/, int* status) {
  *status = capturing ? 1 : kNotCapturing;
  return kSuccess;
}

Status cuMemAlloc_v2(Address* address, size_t bytes) {
  void* memory = nullptr;
  if (contexts.empty()) return kInvalidContext;
  if (bytes == 0 || posix_memalign(&memory, 256, bytes) != 0) return kInvalidValue;
  *address = reinterpret_cast<Address>(std::memset(memory, 0xFF, bytes));
  return kSuccess;
}

Status cuMemFree_v2(Address address) {
  std::free(pointer(address));
  return contexts.empty() ? kInvalidContext : kSuccess;
}

Status cuMemAllocAsync(Address* address, size_t bytes, Handle /*stream*/) {
  return cuMemAlloc_v2(address, bytes);
}
Status cuMemFreeAsync(Address address, Handle /*stream*/) { return cuMemFree_v2(address); }

Status cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  *memory = std::malloc(bytes);
  return contexts.empty() ? kInvalidContext : kSuccess;
}

Status cuMemHostGetDevicePointer_v2(Address* address, void* memory, unsigned /*flags*/) {
  *address = reinterpret_cast<Address>(memory);
  return kSuccess;
}

Status cuMemsetD8Async(Address address, unsigned char value, size_t bytes, Handle stream) {
  return queue(stream, [=] { return std::memset(pointer(address), value, bytes), kSuccess; });
}

Status cuMemcpyDtoHAsync_v2(void* to, Address from, size_t bytes, Handle stream) {
  return queue(stream, [=] { return std::memcpy(to, pointer(from), bytes), kSuccess; });
}

Status cuMemcpyHtoDAsync_v2(Address to, const void* from, size_t bytes, Handle stream) {
  return queue(stream, [=] { return std::memcpy(pointer(to), from, bytes), kSuccess; });
}

const char* nvrtcGetErrorString(Status status) { return kReasons.at(status); }

Status nvrtcVersion(int* major, int* minor) {
  *major = *minor = 99;
  return kSuccess;
}

Status nvrtcGetNumSupportedArchs(int* count) { return cuDeviceGetCount(count); }

Status nvrtcGetSupportedArchs(int* known) {
  std::copy(capabilities.begin(), capabilities.end(), known);
  return kSuccess;
}

Status nvrtcCreateProgram(Handle* program, const char* source, const char* name, int /*headers*/,
                          const char* const* /*texts*/, const char* const* /*names*/) {
  *program = new Program{name, source, {}};
  return kSuccess;
}

Status nvrtcDestroyProgram(Handle* program) {
  delete static_cast<Program*>(*program);
  return kSuccess;
}

Status nvrtcCompileProgram(Handle handle, int /*count*/, const char* const* /*options*/) {
  Program& program = *static_cast<Program*>(handle);
  const char* folder = std::getenv("EMULATOR_SOURCES");
  if (folder == nullptr) return kInvalidValue;
  std::FILE* file = std::fopen((folder + ("/" + program.name) + ".cu").c_str(), "w");
  if (file == nullptr) return kInvalidValue;
  std::fputs(program.source.c_str(), file);
  std::fclose(file);
  const std::string command = R"("$EMULATOR_PYTHON" -IS "$EMULATOR_BUILD" "$EMULATOR_SOURCES"/)" +
                              program.name + ".cu 2>&1";
  std::FILE* pipe = popen(command.c_str(), "r");
  for (int byte = 0; (byte = std::fgetc(pipe)) != EOF;) program.output += static_cast<char>(byte);
  return pclose(pipe) == 0 ? kSuccess : kInvalidValue;
}

Status nvrtcGetProgramLogSize(Handle program, size_t* size) { return output_size(program, size); }
Status nvrtcGetProgramLog(Handle program, char* to) { return output(program, to); }
Status nvrtcGetCUBINSize(Handle program, size_t* size) { return output_size(program, size); }
Status nvrtcGetCUBIN(Handle program, char* to) { return output(program, to); }
Status nvrtcGetPTXSize(Handle program, size_t* size) { return output_size(program, size); }
Status nvrtcGetPTX(Handle program, char* to) { return output(program, to); }

const char* cublasGetStatusString(Status status) { return kReasons.at(status); }

Status cublasCreate_v2(Handle* handle) {
  if (contexts.empty()) return kInvalidContext;
  *handle = new Blas{contexts.back()};
  return kSuccess;
}

Status cublasSetMathMode(Handle /*handle*/, int mode) {
  return mode == kNoNarrowReductions ? kSuccess : kInvalidValue;
}

Status cublasSetStream_v2(Handle handle, Handle stream) {
  static_cast<Blas*>(handle)->stream = stream;
  return kSuccess;
}

Status cublasSetWorkspace_v2(Handle /*handle*/, void* workspace, size_t /*bytes*/) {
  return reinterpret_cast<Address>(workspace) % 256 == 0 ? kSuccess : kInvalidValue;
}

// Column-major: c[m, n] = op(a)[m, k] @ op(b)[k, n].
Status cublasGemmEx(Handle handle, int a_op, int b_op, int m, int n, int k, const void* alpha,
                    const void* a, int a_type, int lda, const void* b, int b_type, int ldb,
                    const void* beta, void* c, int c_type, int ldc, int compute,
                    int /*algorithm*/) {
  const Blas& blas = *static_cast<Blas*>(handle);
  if (contexts.empty() || contexts.back() != blas.context) return kInvalidContext;
  const bool types_agree = a_type == b_type && (c_type == a_type || c_type == kRealFloat32);
  if (!types_agree || compute != kComputeFloat32 || lda < (a_op == kAsItIs ? m : k) ||
      ldb < (b_op == kAsItIs ? k : n) || ldc < m || read(alpha, kRealFloat32, 0) != 1 ||
      read(beta, kRealFloat32, 0) != 0) {
    return kInvalidValue;
  }
  return queue(blas.stream, [=] {
    for (long index = 0; index < long{m} * n; ++index) {
      const long i = index % m;
      const long j = index / m;
      float sum = 0;
      for (long l = 0; l < k; ++l) {
        sum += read(a, a_type, a_op == kAsItIs ? i + l * lda : l + i * lda) *
               read(b, b_type, b_op == kAsItIs ? l + j * ldb : j + l * ldb);
      }
      write(c, c_type, i + j * ldc, sum);
    }
    return kSuccess;
  });
}

}  // extern "C"
// NOLINTEND(concurrency-mt-unsafe, bugprone-command-processor, readability-non-const-parameter)
