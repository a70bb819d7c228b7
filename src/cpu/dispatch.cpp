// Choosing the instruction set at run time.
#include <atomic>
#include <vector>

#include "base/check.h"
#include "cpu/isa/amx.h"
#include "cpu/kernels.h"
#include "packmul/runtime.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace packmul {
namespace detail::cpu {
namespace {

#ifdef __x86_64__
// Older compilers' `__builtin_cpu_supports` does not know it.
[[maybe_unused]] bool has_avx_vnni() {
  unsigned eax = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax & 1U << 4) != 0;
}
#elif defined(__aarch64__) && defined(__linux__)
bool has_dot_product() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
bool has_i8mm() { return (getauxval(AT_HWCAP2) & 1U << 13) != 0; }  // older headers lack its name
#elif defined(__APPLE__)
bool has_dot_product() { return true; }

bool has_i8mm() {
  int has = 0;
  size_t size = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &size, nullptr, 0) == 0 && has != 0;
}
#endif

// Best first.
const std::vector<const Kernels*>& runnable() {
  static const auto all = [] {
#ifdef PACKMUL_EMULATE_AVX512
    return std::vector{&amx_kernels(), &avx512_vnni_kernels(), &avx512_kernels(),
                       &avx_vnni_kernels()};
#else
    std::vector<const Kernels*> found;
#if defined(__x86_64__) && !defined(PACKMUL_NO_AVX)
    // Every CPU with both of these has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifndef PACKMUL_NO_AVX512
      if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
#ifdef PACKMUL_HAS_AMX
        if (__builtin_cpu_supports("avx512vnni") && ask_for_amx()) found.push_back(&amx_kernels());
#endif
        if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512_vnni_kernels());
        found.push_back(&avx512_kernels());
      }
#endif
      if (has_avx_vnni()) found.push_back(&avx_vnni_kernels());
      found.push_back(&avx2_kernels());
    }
#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
    if (has_dot_product()) {
      if (has_i8mm()) found.push_back(&neon_i8mm_kernels());
      found.push_back(&neon_kernels());
    }
#elif defined(__ARM_FEATURE_DOTPROD)
    found.push_back(&neon_kernels());
#endif
    found.push_back(&portable_kernels());
    return found;
#endif
  }();
  return all;
}

std::atomic<size_t> chosen{0};

}  // namespace

const Kernels& active_kernels() { return *runnable()[chosen]; }

}  // namespace detail::cpu

std::vector<std::string_view> available_isas() {
  std::vector<std::string_view> names;
  for (const auto* kernels : detail::cpu::runnable()) names.push_back(kernels->isa);
  return names;
}

void set_isa(std::string_view name) {
  detail::cpu::chosen =
      name.empty() ? 0 : detail::choose("set_isa", "instruction set", name, available_isas());
}

}  // namespace packmul
