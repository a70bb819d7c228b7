// Settings for the whole process. The thread count never changes a result.
#pragma once

#include <string_view>
#include <vector>

namespace packmul {

/// 0 restores the default: the cores in the CPU affinity mask, up to the cgroup's quota.
void set_num_threads(int count);
int get_num_threads();

/// The instruction sets that this CPU can run, best first.
std::vector<std::string_view> available_isas();
/// Forces one of `available_isas()`. An empty name restores the best.
void set_isa(std::string_view name);

}  // namespace packmul
