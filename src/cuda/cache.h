// Compiled kernels on disk: in $PACKMUL_CACHE, or else packmul/ in the user's cache folder.
//
// A file appears whole, by renaming, so processes need no lock. It holds all that went into it and
// a checksum of what came out, so a stale or damaged one is only compiled again. A cache that can't
// be written is done without.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace packmul::detail::cuda {

class CacheEntry {
 public:
  CacheEntry(std::string_view label, std::string recipe);

  std::optional<std::string> read() const;
  void write(std::string_view image) const;

 private:
  std::string recipe_;
  std::filesystem::path path_;  // empty if the user has no cache folder
};

}  // namespace packmul::detail::cuda
