#pragma once

#include <string_view>

namespace packmul::detail::gpu {

/// The text of a file that kernels are made of, as `#include` names it, or nothing for any other.
/// CMake writes the definition.
std::string_view embedded_file(std::string_view path);

}  // namespace packmul::detail::gpu
