#include "cuda/library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

#include "base/check.h"

namespace packmul::detail::cuda {

// NOLINTBEGIN(concurrency-mt-unsafe): nothing here sets the environment, and dlerror is per thread.
Library::Library(const char* setting, std::initializer_list<const char*> files,
                 const char* remedy) {
  const char* given = std::getenv(setting);
  const std::vector<const char*> choices =
      given != nullptr && *given != 0 ? std::vector{given} : std::vector(files);
  std::string first_error;
  for (const int only_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* file : choices) {
      file_ = file;
      handle_ = dlopen(file, RTLD_NOW | RTLD_LOCAL | only_loaded);
      if (handle_ != nullptr) return;
      if (only_loaded == 0 && first_error.empty()) first_error = dlerror();
    }
  }
  fail<DeviceError>("cuda", first_error, "; ", remedy, ", or name its file in ", setting);
}
// NOLINTEND(concurrency-mt-unsafe)

Library::Symbol Library::operator[](const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail<DeviceError>("cuda", file_, " is too old: it has no ", name);
  return {address};
}

}  // namespace packmul::detail::cuda
