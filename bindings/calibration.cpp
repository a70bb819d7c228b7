// Calibrated rounding. Python is asked for one matrix's statistics at a time, since those of a
// whole stack of experts can be larger than the model.
#include "calibration.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "encode/calibrated.h"
#include "encode/feedback.h"
#include "interruptible.h"
#include "spec.h"
#include "tensor/packed.h"

namespace packmul::bindings {
namespace {

using Factors =
    std::optional<std::tuple<std::tuple<Input, Input, Input>,
                             std::optional<std::pair<Input, Input>>, std::optional<Input>>>;

QuantizedTensor quantize_calibrated(const ArrayView& w, std::string_view format,
                                    const QuantizeOptions& options,
                                    const std::function<Factors(int64_t)>& statistics) {
  Factors held;
  const Interruptible scope;  // calling back takes the lock again
  const auto views = [&](int64_t matrix) -> std::optional<detail::Statistics> {
    held = statistics(matrix);
    if (!held) return std::nullopt;
    const auto& [inputs, outputs, target] = *held;
    const auto& [order, feedback, importance] = inputs;
    detail::Statistics found{{view_of(order), view_of(feedback), view_of(importance)}, {}, {}};
    if (outputs) found.outputs = {view_of(outputs->first), view_of(outputs->second)};
    if (target) found.target = view_of(*target);
    return found;
  };
  const detail::Encoding encoding = detail::make_encoding("calibrate", w, format, options);
  return detail::pack(detail::encode_calibrated(encoding, w, options.double_quant, views));
}

}  // namespace

void bind_calibration(nb::module_& m) {
  using namespace nb::literals;
  m.attr("LONGEST_COUPLED_GROUP") = detail::kLongestCoupledGroup;
  m.attr("STAGE_ROWS") = detail::kStageRows;
  m.def(
      "quantize_calibrated",
      [](const Input& w, std::string_view format, const QuantizeOptions& options,
         const std::function<Factors(int64_t)>& statistics) {
        return hand_over(quantize_calibrated(view_of(w), format, options, statistics));
      },
      "w"_a, "format"_a, "options"_a, "statistics"_a);
}

}  // namespace packmul::bindings
