// packmul._core. Results go into arrays that the caller has made.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "base/check.h"
#include "calibration.h"
#include "decoder.h"
#include "exchange.h"
#include "format/rows.h"
#include "gpu.h"
#include "interruptible.h"
#include "layout/packmul.h"
#include "layout/spec_record.h"
#include "names.h"
#include "packmul/packmul.h"
#include "spec.h"
#include "tensor/concatenation.h"
#include "xla/handlers.h"

namespace packmul::bindings {
namespace {

using namespace nb::literals;
using Unlocked = nb::call_guard<Interruptible>;

template <class Function>
auto unlocked(const Function& function) {
  const Interruptible scope;
  return function();
}

std::optional<ArrayView> view_of(const std::optional<Input>& array) {
  return array ? std::optional(bindings::view_of(*array)) : std::nullopt;
}

using bindings::view_of;

std::optional<DType> dtype_if_named(std::optional<std::string_view> name) {
  return name ? std::optional(dtype_named(*name)) : std::nullopt;
}

const detail::Spec& fields(const TensorSpec& spec) { return spec.geometry()->spec; }

void bind_descriptions(nb::module_& m) {
  nb::class_<TensorSpec>(m, "Spec")
      .def(nb::init<std::string_view>(), "text"_a)
      .def_prop_ro("format", [](const TensorSpec& s) { return fields(s).format->name; })
      .def_prop_ro("shape", &TensorSpec::shape)
      .def_prop_ro("nbytes", &TensorSpec::nbytes)
      .def_prop_ro("dtype", [](const TensorSpec& s) { return name_of(fields(s).dtype); })
      .def_prop_ro("group_size", [](const TensorSpec& s) { return fields(s).group_size; })
      .def_prop_ro("axis", [](const TensorSpec& s) { return fields(s).axis; })
      .def_prop_ro("double_quant", [](const TensorSpec& s) { return fields(s).is_nested(); })
      .def_prop_ro("scale_dtype",
                   [](const TensorSpec& s) { return name_of(fields(s).scale_dtype()); })
      .def_prop_ro(
          "zero_point",
          [](const TensorSpec& s) { return fields(s).scales.offset == Offset::kZeroPoint; })
      .def_prop_ro("ordered", [](const TensorSpec& s) { return fields(s).is_ordered(); })
      .def_prop_ro("layout_version",
                   [](const TensorSpec& s) { return detail::layout_version(fields(s)); })
      .def_prop_ro("slice_lengths",
                   [](const TensorSpec& s) { return detail::slice_lengths(fields(s)); });

  nb::class_<Format>(m, "Format")
      .def_ro("name", &Format::name)
      .def_ro("bits", &Format::bits)
      .def_ro("default_group_size", &Format::default_group_size)
      .def_prop_ro("has_nan_scale", &Format::has_nan_scale)
      .def_prop_ro("methods", [](const Format& format) { return methods(format); });
  m.def("find_format", &find_format, "name"_a, nb::rv_policy::reference);
  m.def("formats", [] { return std::vector(formats().begin(), formats().end()); });
  m.def("layouts", &layouts);
  m.attr("LAYOUT_VERSION") = detail::kLayoutVersion;
}

void bind_quantizing(nb::module_& m) {
  nb::class_<QuantizeOptions>(m, "Options")
      .def(
          "__init__",
          [](QuantizeOptions* options, std::optional<int64_t> group_size, std::optional<int> axis,
             const std::string& method, bool double_quant, const std::string& scale_rule,
             const std::string& rounding, std::optional<float> tensor_scale,
             std::optional<std::string_view> scale_dtype, bool zero_point) {
            new (options)
                QuantizeOptions{group_size, axis,     method,       double_quant,
                                scale_rule, rounding, tensor_scale, dtype_if_named(scale_dtype),
                                zero_point};
          },
          "group_size"_a.none(), "axis"_a.none(), "method"_a, "double_quant"_a, "scale_rule"_a,
          "rounding"_a, "tensor_scale"_a.none(), "scale_dtype"_a.none(), "zero_point"_a)
      .def("settings", [](const QuantizeOptions& options) {
        nb::dict all;
        all["group_size"] = options.group_size;
        all["axis"] = options.axis;
        all["method"] = options.method;
        all["double_quant"] = options.double_quant;
        all["scale_rule"] = options.scale_rule;
        all["rounding"] = options.rounding;
        all["tensor_scale"] = options.tensor_scale;
        all["scale_dtype"] = options.scale_dtype ? name_of(*options.scale_dtype) : "";
        all["zero_point"] = options.zero_point;
        return all;
      });
  m.def(
      "quantize",
      [](const Input& w, std::string_view format, const QuantizeOptions& options) {
        return hand_over(unlocked([&] { return quantize(view_of(w), format, options); }));
      },
      "w"_a, "format"_a, "options"_a);
  m.def(
      "fake_quantize",
      [](const Input& x, std::string_view format, const QuantizeOptions& options,
         const Output& out) { fake_quantize(view_of(x), format, view_of(out), options); },
      "x"_a, "format"_a, "options"_a, "out"_a.noconvert(), Unlocked());
  m.def(
      "fake_quantize_backward",
      [](const Input& x, const Input& grad, std::string_view format, const QuantizeOptions& options,
         std::string_view role, const Output& out) {
        fake_quantize_backward(view_of(x), view_of(grad), format, view_of(out), options,
                               role_named(role));
      },
      "x"_a, "grad"_a, "format"_a, "options"_a, "role"_a, "out"_a.noconvert(), Unlocked());
}

// The pieces are taken one at a time, so that Python may make each as it is wanted.
template <bool Stacks>
auto join(const nb::iterable& pieces, int64_t length) {
  detail::Concatenation whole(length);
  for (const nb::handle each : pieces) {
    const auto [spec, bytes] = nb::cast<std::pair<TensorSpec, Input>>(each);
    const QuantizedTensor piece = borrow(spec, bytes);
    unlocked([&] { whole.add((Stacks ? detail::with_leading_axis(piece) : piece).packed()); });
  }
  return hand_over(whole.finish());
}

void bind_rows(nb::module_& m) {
  m.def("concatenate", &join<false>, "pieces"_a, "length"_a);
  m.def("stack", &join<true>, "pieces"_a, "length"_a);
  m.def(
      "take_rows",
      [](const TensorSpec& spec, const Input& bytes, const std::vector<int64_t>& rows) {
        return hand_over(unlocked([&] {
          return detail::pack(
              detail::take_rows(detail::unpack(borrow(spec, bytes).packed()), rows));
        }));
      },
      "spec"_a, "storage"_a, "rows"_a);
  m.def(
      "as_piece",
      [](const TensorSpec& spec, const Input& bytes, bool ordered) {
        return hand_over(unlocked([&] {
          return detail::pack(
              detail::as_piece(detail::unpack(borrow(spec, bytes).packed()), ordered));
        }));
      },
      "spec"_a, "storage"_a, "ordered"_a);
  // A matrix and a stack of one are the same bytes.
  m.def(
      "spec_of_only_matrix",
      [](const TensorSpec& spec) {
        const Array text = detail::spec_record(detail::only_matrix(fields(spec))).finish();
        return std::string(text.data<char>(), text.size());
      },
      "spec"_a);
}

void bind_layouts(nb::module_& m) {
  m.def(
      "codes",
      [](const TensorSpec& spec, const Input& bytes) {
        return to_numpy(borrow(spec, bytes).codes());
      },
      "spec"_a, "storage"_a);
  m.def(
      "scales",
      [](const TensorSpec& spec, const Input& bytes) {
        return to_numpy(borrow(spec, bytes).scales());
      },
      "spec"_a, "storage"_a);
  m.def(
      "offsets",
      [](const TensorSpec& spec, const Input& bytes) {
        const std::optional<Array> offsets = borrow(spec, bytes).offsets();
        return offsets ? std::optional(to_numpy(*offsets)) : std::nullopt;
      },
      "spec"_a, "storage"_a);
  m.def(
      "to_tensors",
      [](const TensorSpec& spec, const Input& bytes, std::string_view layout,
         bool swizzled_scales) {
        std::map<std::string, NumPy> arrays;
        for (const auto& [name, tensor] :
             unlocked([&] { return to_tensors(borrow(spec, bytes), layout, {swizzled_scales}); })) {
          arrays[name] = to_numpy(tensor);
        }
        return arrays;
      },
      "spec"_a, "storage"_a, "layout"_a, "swizzled_scales"_a);
  m.def(
      "from_tensors",
      [](std::string_view layout, const std::map<std::string, Input>& arrays,
         const std::string& format, std::optional<int64_t> group_size,
         const std::optional<Shape>& shape, std::optional<std::string_view> dtype,
         bool swizzled_scales, std::optional<int64_t> group_rows) {
        TensorViews tensors;
        for (const auto& [name, array] : arrays) tensors[name] = view_of(array);
        const ImportOptions options{format,          group_size, shape, dtype_if_named(dtype),
                                    swizzled_scales, group_rows};
        return hand_over(unlocked([&] { return from_tensors(layout, tensors, options); }));
      },
      "layout"_a, "tensors"_a, "format"_a, "group_size"_a.none(), "shape"_a.none(),
      "dtype"_a.none(), "swizzled_scales"_a, "group_rows"_a.none());
}

void bind_operations(nb::module_& m) {
  m.def(
      "dequantize",
      [](const TensorSpec& spec, const Input& bytes, const Output& out) {
        dequantize(borrow(spec, bytes), view_of(out));
      },
      "spec"_a, "storage"_a, "out"_a.noconvert(), Unlocked());
  m.def(
      "linear",
      [](const Input& x, const TensorSpec& spec, const Input& bytes,
         const std::optional<Input>& bias, std::string_view precision, const Output& out) {
        linear(view_of(x), borrow(spec, bytes), view_of(out), view_of(bias),
               precision_named("linear", precision));
      },
      "x"_a, "spec"_a, "storage"_a, "bias"_a.none(), "precision"_a, "out"_a.noconvert(),
      Unlocked());
  m.def(
      "matmul",
      [](const Input& x, const TensorSpec& spec, const Input& bytes, std::string_view precision,
         const Output& out) {
        matmul(view_of(x), borrow(spec, bytes), view_of(out), precision_named("matmul", precision));
      },
      "x"_a, "spec"_a, "storage"_a, "precision"_a, "out"_a.noconvert(), Unlocked());
  m.def(
      "embedding",
      [](const Input& ids, const TensorSpec& spec, const Input& bytes, const Output& out) {
        embedding(view_of(ids), borrow(spec, bytes), view_of(out));
      },
      "ids"_a, "spec"_a, "storage"_a, "out"_a.noconvert(), Unlocked());
  m.def(
      "plan",
      [](const TensorSpec& spec, const Input& bytes, int64_t rows, std::string_view precision,
         std::string_view op) {
        return fields_of(
            plan(borrow(spec, bytes), rows, precision_named("plan", precision), product_named(op)));
      },
      "spec"_a, "storage"_a, "rows"_a, "precision"_a, "op"_a);
}

void bind_grouped(nb::module_& m) {
  m.def(
      "gmm",
      [](const Input& lhs, const TensorSpec* spec, const Input& rhs, const Input& group_sizes,
         bool transpose_rhs, int64_t group_offset, const std::optional<Input>& existing_out,
         const std::string& lhs_format, const std::string& rhs_format, std::string_view precision,
         const Output& out) {
        const GmmOptions options{transpose_rhs, group_offset, view_of(existing_out),
                                 lhs_format,    rhs_format,   precision_named("gmm", precision)};
        if (spec != nullptr) {
          gmm(view_of(lhs), borrow(*spec, rhs), view_of(group_sizes), view_of(out), options);
        } else {
          gmm(view_of(lhs), view_of(rhs), view_of(group_sizes), view_of(out), options);
        }
      },
      "lhs"_a, "spec"_a.none(), "rhs"_a, "group_sizes"_a, "transpose_rhs"_a, "group_offset"_a,
      "existing_out"_a.none(), "lhs_format"_a, "rhs_format"_a, "precision"_a, "out"_a.noconvert(),
      Unlocked());
  m.def(
      "tgmm",
      [](const Input& lhs, const Input& rhs, const Input& group_sizes, bool transpose_lhs,
         int64_t group_offset, const std::optional<Input>& existing_out, const Output& out) {
        tgmm(view_of(lhs), view_of(rhs), view_of(group_sizes), view_of(out),
             {transpose_lhs, group_offset, view_of(existing_out)});
      },
      "lhs"_a, "rhs"_a, "group_sizes"_a, "transpose_lhs"_a, "group_offset"_a,
      "existing_out"_a.none(), "out"_a.noconvert(), Unlocked());
}

void bind_runtime(nb::module_& m) {
  m.def("set_num_threads", &set_num_threads, "count"_a);
  m.def("get_num_threads", &get_num_threads);
  m.def("available_isas", &available_isas);
  m.def("set_isa", &set_isa, "name"_a);
  m.def(
      "share_threads",
      [](uintptr_t parallel, uintptr_t max_threads) {
        detail::share_threads({std::bit_cast<decltype(detail::OpenMp::parallel)>(parallel),
                               std::bit_cast<decltype(detail::OpenMp::max_threads)>(max_threads)});
      },
      "parallel"_a, "max_threads"_a);
  m.def("view_as_numpy", &view_as_numpy, "array"_a);
}

// Other errors are `std::invalid_argument`s, which already become ValueError.
void translate_type_error(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const TypeError& type_error) {
    PyErr_SetString(PyExc_TypeError, type_error.what());
  }
}

}  // namespace
}  // namespace packmul::bindings

NB_MODULE(_core, m) {
  using namespace packmul::bindings;
  // Specs are cached for the life of the process, which is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_type_error);
  bind_descriptions(m);
  bind_quantizing(m);
  bind_calibration(m);
  bind_rows(m);
  bind_layouts(m);
  bind_operations(m);
  bind_exchange(m);
  bind_grouped(m);
  bind_decoder(m);
  bind_runtime(m);
  bind_gpu(m);
  bind_gpu_probes(m);
  bind_xla(m);
}
