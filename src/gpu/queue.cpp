#include "gpu/queue.h"

#include <algorithm>

#include "base/check.h"

namespace packmul::detail::gpu {

void Job::add_launch(Launch launch) {
  const int64_t most = queue_.backend().most_blocks(queue_.backend().threads(launch.variant));
  if (launch.blocks > most) {
    fail(launch.variant.name(), "this needs ", launch.blocks, " blocks of threads, but ",
         queue_.backend().name, " allows ", most, "; split the input");
  }
  if (launch.blocks > 0) add(std::move(launch));
}

std::vector<Variant> Job::untrusted(const CodePath& path) const {
  std::vector<Variant> variants;
  for (const Step& step : steps_) {
    const auto* launch = std::get_if<Launch>(&step);
    const auto* product = std::get_if<DenseProduct>(&step);
    if (launch == nullptr && product == nullptr) continue;
    const Variant& variant = launch != nullptr ? launch->variant : product->variant;
    if (!queue_.trusted().contains(variant, path) &&
        std::find(variants.begin(), variants.end(), variant) == variants.end()) {
      variants.push_back(variant);
    }
  }
  return variants;
}

void Job::run() const {
  for (const Step& step : steps_) queue_.run(step);
}

Array download(Queue& queue, const ArrayView& array) {
  Array copy(array.dtype, array.shape);
  if (copy.nbytes() > 0) queue.read(copy.data(), array.data, copy.nbytes());
  return copy;
}

ArrayView upload(Queue& queue, const ArrayView& array) {
  const int64_t bytes = element_count(array.shape) * size_of(array.dtype);
  void* address = queue.allocate(bytes);
  if (bytes > 0) queue.write(address, array.data, bytes);
  return {address, array.dtype, array.shape};
}

}  // namespace packmul::detail::gpu
