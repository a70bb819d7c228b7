#pragma once

#include <string>

namespace packmul::detail::cuda {

/// The one capability with `wgmma`.
inline constexpr int kHopper = 90;

/// What the driver loads for a GPU of `capability`, such as 90: from the cache on disk, or else
/// from NVRTC. `name` is the kernel's.
std::string compile(const std::string& name, const std::string& source, int capability);

}  // namespace packmul::detail::cuda
