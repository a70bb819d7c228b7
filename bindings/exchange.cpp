// `linear` on torch tensors as they are, through DLPack's table of C functions. Wrapping each in a
// capsule takes longer than a small layer's product.
#include "exchange.h"

#include <nanobind/stl/string_view.h>

#include <optional>

#include "interruptible.h"
#include "names.h"
#include "spec.h"

namespace packmul::bindings {
namespace {

// The start of `DLPackExchangeAPI`, in every version 1.
struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const void* earlier;
  std::array<void (*)(), 3> owning;
  int (*lend)(PyObject* array, nb::dlpack::dltensor* view);
};

class Exchange {
 public:
  explicit Exchange(const nb::object& capsule)
      : api_(capsule.is_none() ? nullptr
                               : static_cast<const ExchangeApi*>(
                                     nb::cast<nb::capsule>(capsule).data("dlpack_exchange_api"))) {
    if (api_ != nullptr && (api_->major != 1 || api_->lend == nullptr)) api_ = nullptr;
  }

  // None for anything unusual, and so for most mistakes: the general way has the words for those.
  nb::object linear(nb::handle x, const TensorSpec& spec, nb::handle storage, nb::handle bias,
                    std::string_view precision) const {
    const auto input = view<ArrayView>(x, true);
    const auto bytes = view<ArrayView>(storage, false);
    const auto added = bias.is_none() ? std::nullopt : view<ArrayView>(bias, true);
    if (!input || input->shape.empty() || spec.shape().size() != 2 || !bytes ||
        (!added && !bias.is_none())) {
      return nb::none();
    }
    nb::object out = empty_like(x, input->shape, spec.shape().front());
    const auto output = view<MutableArrayView>(out, true);
    if (!output) return nb::none();
    {
      const Interruptible unlocked;
      const std::span resident(static_cast<const std::byte*>(bytes->data),
                               element_count(bytes->shape));
      packmul::linear(*input, packmul::borrow(spec, resident), *output, added,
                      precision_named("linear", precision));
    }
    return out;
  }

 private:
  // If the array is contiguous, on the CPU, not empty, and of `floats` or else of bytes.
  template <class View>
  std::optional<View> view(nb::handle array, bool floats) const {
    nb::dlpack::dltensor lent;
    if (api_ == nullptr || api_->lend(array.ptr(), &lent) != 0) {
      PyErr_Clear();
      return std::nullopt;
    }
    const auto dtype = find_dtype(lent.dtype);
    const bool fits =
        dtype && (floats ? detail::is_float(*dtype) && lent.dtype != nb::dtype<uint16_t>()
                         : *dtype == DType::kInt8);
    if (!fits || lent.data == nullptr || lent.device.device_type != nb::device::cpu::value) {
      return std::nullopt;
    }
    for (int64_t axis = lent.ndim - 1, stride = 1; axis >= 0; stride *= lent.shape[axis--]) {
      if (lent.shape[axis] > 1 && lent.strides[axis] != stride) return std::nullopt;
    }
    return View{static_cast<std::byte*>(lent.data) + lent.byte_offset, *dtype,
                Shape(lent.shape, lent.shape + lent.ndim)};
  }

  // Sizes given one by one take PyTorch a microsecond less to parse than a tuple does.
  nb::object empty_like(nb::handle x, const Shape& shape, int64_t last) const {
    const auto call = nb::steal<nb::tuple>(PyTuple_New(std::ssize(shape) + 1));
    PyObject** arguments = &PyTuple_GET_ITEM(call.ptr(), 0);
    arguments[0] = x.inc_ref().ptr();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      arguments[axis + 1] = nb::int_(axis + 1 < shape.size() ? shape[axis] : last).release().ptr();
    }
    PyObject* made = PyObject_VectorcallMethod(new_empty_.ptr(), arguments, call.size(), nullptr);
    if (made == nullptr) throw nb::python_error();
    return nb::steal(made);
  }

  const ExchangeApi* api_;
  nb::object new_empty_ = nb::steal(PyUnicode_InternFromString("new_empty"));
};

}  // namespace

void bind_exchange(nb::module_& m) {
  nb::class_<Exchange>(m, "Exchange")
      .def(nb::init<const nb::object&>(), nb::arg("api").none())
      .def("linear", &Exchange::linear, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg());
}

}  // namespace packmul::bindings
