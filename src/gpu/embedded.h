#pragma once

#include <string_view>

namespace packmul::detail::gpu {

/// The text of a file under src/ that kernels are made of, or nothing if it is not one of those.
/// CMake writes the definition.
std::string_view embedded_file(std::string_view path);

}  // namespace packmul::detail::gpu
