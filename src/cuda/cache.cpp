#include "cuda/cache.h"

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <random>
#include <sstream>

#include "base/check.h"

namespace packmul::detail::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 16;

// FNV-1a.
std::string digest(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return concat(std::hex, std::setfill('0'), std::setw(kDigestLength), hash);
}

fs::path from_environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets any
  return value != nullptr ? value : "";
}

fs::path cache_folder() {
  if (fs::path own = from_environment("PACKMUL_CACHE"); !own.empty()) return own;
  if (const fs::path all = from_environment("XDG_CACHE_HOME"); !all.empty()) return all / "packmul";
  const fs::path home = from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "packmul";
}

}  // namespace

CacheEntry::CacheEntry(std::string_view label, std::string recipe)
    : recipe_(std::move(recipe)), path_(cache_folder()) {
  if (!path_.empty()) path_ /= concat(label, ".", digest(recipe_));
}

std::optional<std::string> CacheEntry::read() const {
  const std::ifstream file(path_, std::ios::binary);
  std::ostringstream all;
  all << file.rdbuf();
  const std::string bytes = all.str();
  if (bytes.size() < recipe_.size() + kDigestLength || !bytes.starts_with(recipe_))
    return std::nullopt;
  std::string image = bytes.substr(recipe_.size() + kDigestLength);
  if (bytes.compare(recipe_.size(), kDigestLength, digest(image)) != 0) return std::nullopt;
  return image;
}

void CacheEntry::write(std::string_view image) const {
  if (path_.empty()) return;
  std::error_code error;
  fs::create_directories(path_.parent_path(), error);
  std::random_device random;
  const fs::path partial = concat(path_.string(), ".", random(), random(), ".partial");
  std::ofstream file(partial, std::ios::binary);
  file << recipe_ << digest(image) << image;
  file.close();
  if (file) fs::rename(partial, path_, error);
  fs::remove(partial, error);
}

}  // namespace packmul::detail::cuda
