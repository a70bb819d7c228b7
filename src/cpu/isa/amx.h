// Whether this build has the AMX kernels, and whether this process may run them.
#pragma once

// A compiler that has either header comes with an assembler that knows the instructions.
#if defined(__x86_64__) && defined(__linux__) && \
    (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>))
#define PACKMUL_HAS_AMX

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace packmul::detail::cpu {

/// Linux lets a process use the tiles only once it has asked.
inline bool ask_for_amx() {
  constexpr unsigned kTilesAndInt8 = 3U << 24;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kTilesAndInt8) == kTilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace packmul::detail::cpu

#endif
