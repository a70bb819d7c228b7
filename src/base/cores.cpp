#include "base/cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <string>
#include <thread>

#include "base/memory.h"

namespace packmul::detail {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int>::max();

// No quota is spelled "max" in version 2, and -1 in version 1.
int64_t quota_of(const std::filesystem::path& group, bool version_2) {
  int64_t quota = 0;
  int64_t period = 0;
  if (version_2) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : kUnlimited;
}

}  // namespace

int cgroup_quota(const std::filesystem::path& root) {
  int64_t least = kUnlimited;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const bool version_2 = controllers.empty();
    if (!version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // A container may see its own group at the top, under a path that only the host has.
    std::filesystem::path group = root / "sys/fs/cgroup" / (version_2 ? "" : "cpu");
    least = std::min(least, quota_of(group, version_2));
    for (const auto& name : std::filesystem::path(path).relative_path()) {
      least = std::min(least, quota_of(group /= name, version_2));
    }
  }
  return least == kUnlimited ? 0 : static_cast<int>(least);
}

int usable_cores() {
#ifdef __linux__
  static const int quota = cgroup_quota("/");
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
    return quota > 0 ? std::min(quota, CPU_COUNT(&cores)) : CPU_COUNT(&cores);
  }
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace packmul::detail
