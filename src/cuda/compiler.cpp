#include "cuda/compiler.h"

#include <memory>
#include <utility>
#include <vector>

#include "base/check.h"
#include "cuda/api.h"
#include "cuda/cache.h"

namespace packmul::detail::cuda {
namespace {

const Nvrtc& nvrtc() {
  static const Nvrtc api;
  return api;
}

void check(Status status, std::string_view name) {
  if (status != 0)
    fail<DeviceError>("cuda", "NVRTC failed on ", name, ": ", nvrtc().nvrtcGetErrorString(status));
}

// The newest architecture that NVRTC knows and the GPU can run.
int nearest_target(int capability, std::string_view name) {
  int count = 0;
  check(nvrtc().nvrtcGetNumSupportedArchs(&count), name);
  std::vector<int> known(count);
  check(nvrtc().nvrtcGetSupportedArchs(known.data()), name);
  int best = 0;
  for (const int each : known) best = each <= capability ? std::max(best, each) : best;
  return best;
}

std::string fetch(Handle program, Status (*size_of)(Handle, size_t*), Status (*get)(Handle, char*),
                  std::string_view name) {
  size_t size = 0;
  check(size_of(program, &size), name);
  std::string bytes(size, '\0');
  check(get(program, bytes.data()), name);
  return bytes;
}

}  // namespace

std::string compile(const std::string& name, const std::string& source, int capability) {
  const Nvrtc& api = nvrtc();
  // For a GPU newer than NVRTC, the driver finishes the job from PTX.
  const int target = nearest_target(capability, name);
  const bool native = target == capability;
  const std::string architecture =
      concat(native ? "sm_" : "compute_", target, capability == kHopper ? "a" : "");
  const std::string chosen = "--gpu-architecture=" + architecture;
  // Matching the CPU bit for bit means that a product and a sum must round separately.
  const std::vector<const char*> options{chosen.c_str(), "--std=c++20",
                                         "--device-as-default-execution-space", "--fmad=false"};

  int major = 0;
  int minor = 0;
  check(api.nvrtcVersion(&major, &minor), name);
  std::string recipe = concat("NVRTC ", major, ".", minor);
  for (const char* option : options) recipe += concat(" ", option);
  const CacheEntry entry(concat(name, ".", architecture), concat(recipe, "\n", source));
  if (std::optional<std::string> cached = entry.read()) return *std::move(cached);

  Handle program = nullptr;
  check(api.nvrtcCreateProgram(&program, source.c_str(), name.c_str(), 0, nullptr, nullptr), name);
  const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, api.nvrtcDestroyProgram);
  if (api.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data()) != 0) {
    const std::string log =
        fetch(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, name);
    const bool old = std::pair(major, minor) < std::pair(12, 6);
    fail<DeviceError>(
        "cuda", "the kernel ", name, " did not compile with ", recipe,
        old ? ". It needs NVRTC 12.6 or later:\n" : ". Run on the CPU instead, and report this:\n",
        log.substr(0, log.find('\0')));
  }
  std::string image = native ? fetch(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, name)
                             : fetch(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX, name);
  entry.write(image);
  return image;
}

}  // namespace packmul::detail::cuda
