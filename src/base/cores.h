// How many cores the process may use.
#pragma once

#include <filesystem>

namespace packmul::detail {

/// The cores in this thread's affinity mask, up to the quota of the process's cgroup.
int usable_cores();

/// The tightest CPU quota of the process's cgroup and those above it, in cores and rounded up, or
/// 0 if there is none. `root` is where `proc` and `sys` are.
int cgroup_quota(const std::filesystem::path& root);

}  // namespace packmul::detail
