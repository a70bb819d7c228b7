// Writes the source of one variant of every GPU kernel into the working folder, for `tidy`.
#include <fstream>
#include <string>

#include "cuda/backend.h"
#include "metal/backend.h"

int main() {  // NOLINT(bugprone-exception-escape): that is as good a failure as any
  namespace detail = packmul::detail;
  const packmul::Format& format = packmul::find_format("affine4");
  for (const detail::gpu::Backend* backend :
       {&detail::cuda::backend(), &detail::metal::backend()}) {
    for (const detail::gpu::Kernel& kernel : backend->kernels) {
      const bool staged = kernel.kind == detail::gpu::Kind::kStages;
      const detail::gpu::Variant variant{
          .kind = kernel.kind,
          .format = &format,
          .scales = {.type = packmul::ScaleType::kFloat16, .offset = packmul::Offset::kFloat},
          .dtype = backend->multiplies_narrow_types ? packmul::DType::kFloat16
                                                    : packmul::DType::kFloat32,
          .rows = staged ? 32 : 8,
          .span = 32,
          .staging = staged ? detail::gpu::Staging{128, 2, 100 << 10} : detail::gpu::Staging{},
          .encoder = "encode_brevitas",
          .encoder_file = "brevitas"};
      std::ofstream(std::string(kind_name(kernel.kind)) + "." + std::string(backend->name) + ".cpp")
          << source_of(variant, *backend);
    }
  }
}
