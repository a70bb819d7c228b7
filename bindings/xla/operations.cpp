#include "operations.h"

#include "../arrays.h"
#include "../names.h"
#include "ops/checks.h"
#include "ops/gpu/operations.h"
#include "packmul/packmul.h"

namespace packmul::bindings::xla {
namespace {

namespace gpu = detail::gpu;
using gpu::Queue;

// The packed operand.
class Weight {
 public:
  explicit Weight(const Call& call) : spec_(call.spec()) {
    const ArrayView storage = call["storage"];
    bytes_ = {static_cast<const std::byte*>(storage.data),
              static_cast<size_t>(element_count(storage.shape) * size_of(storage.dtype))};
    detail::check_storage(*spec_.geometry(), bytes_.data(), std::ssize(bytes_));
  }

  QuantizedTensor on_host() const { return borrow(spec_, bytes_); }
  gpu::Resident on_device() const { return {spec_.geometry().get(), bytes_.data()}; }

 private:
  TensorSpec spec_;
  std::span<const std::byte> bytes_;
};

QuantizeOptions options_of(const Call& call) {
  const auto axis = call.integer("axis");
  const std::string scale_dtype = call.text("scale_dtype");
  return {
      .group_size = call.integer("group_size"),
      .axis = axis ? std::optional(static_cast<int>(*axis)) : std::nullopt,
      .method = call.text("method"),
      .double_quant = call.flag("double_quant"),
      .scale_rule = call.text("scale_rule"),
      .rounding = call.text("rounding"),
      .tensor_scale = call.real("tensor_scale"),
      .scale_dtype = scale_dtype.empty() ? std::nullopt : std::optional(dtype_named(scale_dtype)),
      .zero_point = call.flag("zero_point")};
}

// One that is traced is an operand, which a GPU must be waited for.
int64_t group_offset(const Call& call, Queue* queue) {
  const auto traced = call.find("group_offset");
  if (!traced) return call.integer("group_offset").value_or(0);
  if (!traced->shape.empty()) detail::fail("packmul", "group_offset must be one integer");
  int64_t copy = 0;
  if (queue != nullptr) queue->read(&copy, traced->data, size_of(traced->dtype));
  const void* value = queue != nullptr ? &copy : traced->data;
  return traced->dtype == DType::kInt64 ? detail::load<int64_t>(value)
                                        : detail::load<int32_t>(value);
}

void run_quantize(const Call& call, Queue* queue) {
  const ArrayView w = call["w"];
  const std::string format = call.text("format");
  const QuantizeOptions options = options_of(call);
  const MutableArrayView out = call.result();
  const detail::Geometry geometry(gpu::spec_of_quantized(w, format, options));
  detail::check_storage(geometry, out.data, element_count(out.shape));
  if (queue != nullptr) {
    gpu::quantize(*queue, w, format, options, out.data);
  } else {
    const QuantizedTensor q = quantize(w, format, options);
    detail::check_storage(geometry, out.data, q.nbytes());
    std::ranges::copy(resident_bytes(q), static_cast<std::byte*>(out.data));
  }
}

void run_fake_quantize(const Call& call, Queue* queue) {
  const std::string format = call.text("format");
  if (queue != nullptr) {
    gpu::fake_quantize(*queue, call["x"], format, call.result(), options_of(call));
  } else {
    fake_quantize(call["x"], format, call.result(), options_of(call));
  }
}

void run_fake_quantize_backward(const Call& call, Queue* queue) {
  const std::string format = call.text("format");
  const Role role = role_named(call.text("role"));
  if (queue != nullptr) {
    gpu::fake_quantize_backward(*queue, call["x"], call["grad"], format, call.result(),
                                options_of(call), role);
  } else {
    fake_quantize_backward(call["x"], call["grad"], format, call.result(), options_of(call), role);
  }
}

void run_dequantize(const Call& call, Queue* queue) {
  const Weight weight(call);
  if (queue != nullptr) {
    gpu::dequantize(*queue, weight.on_device(), call.result());
  } else {
    dequantize(weight.on_host(), call.result());
  }
}

void run_embedding(const Call& call, Queue* queue) {
  const Weight weight(call);
  if (queue != nullptr) {
    gpu::embedding(*queue, call["ids"], weight.on_device(), call.result());
  } else {
    embedding(call["ids"], weight.on_host(), call.result());
  }
}

template <Product Kind>
void run_product(const Call& call, Queue* queue) {
  const Weight weight(call);
  const Precision precision =
      precision_named(Kind == Product::kLinear ? "linear" : "matmul", call.text("precision"));
  if (queue != nullptr) {
    gpu::multiply(*queue, Kind, call["x"], weight.on_device(), call.result(), call.find("bias"));
  } else if (Kind == Product::kLinear) {
    linear(call["x"], weight.on_host(), call.result(), call.find("bias"), precision);
  } else {
    matmul(call["x"], weight.on_host(), call.result(), precision);
  }
}

void run_gmm(const Call& call, Queue* queue) {
  const GmmOptions options{.transpose_rhs = call.flag("transpose_rhs"),
                           .group_offset = group_offset(call, queue),
                           .existing_out = call.find("existing_out"),
                           .lhs_format = call.text("lhs_format"),
                           .rhs_format = call.text("rhs_format"),
                           .precision = precision_named("gmm", call.text("precision"))};
  const ArrayView lhs = call["lhs"];
  const ArrayView sizes = call["group_sizes"];
  const auto floats = call.find("rhs");
  if (floats && queue != nullptr) {
    gpu::gmm(*queue, lhs, *floats, sizes, call.result(), options);
  } else if (floats) {
    gmm(lhs, *floats, sizes, call.result(), options);
  } else if (queue != nullptr) {
    gpu::gmm(*queue, lhs, Weight(call).on_device(), sizes, call.result(), options);
  } else {
    gmm(lhs, Weight(call).on_host(), sizes, call.result(), options);
  }
}

void run_tgmm(const Call& call, Queue* queue) {
  const TgmmOptions options{.transpose_lhs = true,
                            .group_offset = group_offset(call, queue),
                            .existing_out = call.find("existing_out")};
  if (queue != nullptr) {
    gpu::tgmm(*queue, call["lhs"], call["rhs"], call["group_sizes"], call.result(), options);
  } else {
    tgmm(call["lhs"], call["rhs"], call["group_sizes"], call.result(), options);
  }
}

}  // namespace

const std::array<Operation, kOperationCount>& operations() {
  static constexpr std::array<Operation, kOperationCount> kAll{{
      {"quantize", run_quantize},
      {"fake_quantize", run_fake_quantize},
      {"fake_quantize_backward", run_fake_quantize_backward},
      {"dequantize", run_dequantize},
      {"embedding", run_embedding, "ids"},
      {"linear", run_product<Product::kLinear>, "x"},
      {"matmul", run_product<Product::kMatmul>, "x"},
      {"gmm", run_gmm},
      {"tgmm", run_tgmm},
  }};
  return kAll;
}

}  // namespace packmul::bindings::xla
