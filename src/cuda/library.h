// NVIDIA's libraries are opened when they are first needed, so building takes none of them, and a
// machine without them still runs on the CPU.
#pragma once

#include <initializer_list>
#include <string>
#include <type_traits>

namespace packmul::detail::cuda {

class Library {
 public:
  /// Opens the file that the environment variable `setting` names, if it is set. Otherwise it takes
  /// one of `files` that the process has already loaded, or else the first that can be. It throws
  /// if there is none, adding `remedy` to the message. A library is never closed.
  Library(const char* setting, std::initializer_list<const char*> files, const char* remedy);

  /// Converts to a pointer to whatever function it is assigned to.
  struct Symbol {
    void* address;

    template <class Function>
      requires std::is_function_v<Function>
    operator Function*() const {  // NOLINT(*-explicit-*)
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol operator[](const char* name) const;

 private:
  std::string file_;
  void* handle_ = nullptr;
};

}  // namespace packmul::detail::cuda
