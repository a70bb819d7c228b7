// What a GPU back end says of itself. The steps in this folder ask this, and never which one it is.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#include "gpu/source.h"
#include "gpu/variant.h"

namespace packmul::detail::gpu {

struct Kernel {
  Kind kind;
  std::string_view file;  ///< Under src/. It defines `Arguments`, `Shared` and `run`.
  int threads;
  std::string_view buffers;  ///< 'r' for each that it only reads, and 'w' for the others.
  /// Adds what the file needs from its back end, if anything.
  void (*write_support)(SourceWriter& out, const Variant& variant) = nullptr;
  /// It may start before earlier work has ended, and waits for that itself.
  bool starts_early = false;
};

/// What routes need to know of one GPU.
struct Processor {
  int multiprocessors = 0;
  int shared_bytes = 0;     ///< Of each.
  bool warpgroups = false;  ///< It has Hopper's `wgmma`.
};

struct Backend {
  std::string_view name;
  std::span<const Kernel> kernels;
  bool multiplies_narrow_types;  ///< 16-bit floats and int8, as they are.
  bool may_have_dense_product;
  /// Whether its compiler keeps to IEEE rounding and subnormals, so that bits equal the CPU's.
  bool rounds_like_cpu;
  int64_t (*most_blocks)(int threads);
  /// What comes before our namespace, and the function that the driver calls.
  void (*write_prelude)(SourceWriter& out);
  void (*write_entry)(SourceWriter& out, const Variant& variant, const Kernel& kernel);

  bool has(Kind kind) const { return find(kind) != kernels.end(); }
  /// It must have one.
  const Kernel& operator[](Kind kind) const { return *find(kind); }

  int threads(const Variant& variant) const {
    return variant.staging.threads > 0 ? variant.staging.threads : (*this)[variant.kind].threads;
  }

 private:
  std::span<const Kernel>::iterator find(Kind kind) const {
    return std::find_if(kernels.begin(), kernels.end(),
                        [=](const Kernel& kernel) { return kernel.kind == kind; });
  }
};

}  // namespace packmul::detail::gpu
