// Which methods serve which formats, and the options that each takes.
#include <algorithm>
#include <cmath>
#include <mutex>
#include <vector>

#include "encode/brevitas.h"
#include "encode/elements.h"
#include "encode/encode.h"
#include "encode/groups.h"

namespace packmul {
namespace detail {
namespace {

// In the order of ScaleRule.
constexpr std::array<std::string_view, 5> kRuleNames{"floor", "ceil", "even", "rceil", "round"};

// NOLINTNEXTLINE(*-macro-usage): a GPU's source calls the function by its name
#define PACKMUL_IN_FILE(file, function) \
  NamedEncoder { function, #function, file }

Method brevitas(Family family, std::vector<std::string_view> scale_rules = {}) {
  return {.family = family,
          .name = "brevitas",
          .encoder = PACKMUL_IN_FILE("brevitas", encode_brevitas),
          .scale_rules = std::move(scale_rules),
          .simulate = PACKMUL_IN_FILE("brevitas", simulate_brevitas),
          .backward = brevitas_backward};
}

Method searching(Family family) {
  return {.family = family,
          .name = "search",
          .encoder = {encode_search},
          .prepare = guess_importance,
          .refine = refine_by_search};
}

// The first method of a family is its default.
const std::vector<Method>& all_methods() {
  using enum Family;
  constexpr NamedEncoder kAbsmax = PACKMUL_IN_FILE("symmetric", encode_absmax);
  constexpr NamedEncoder kOcp = PACKMUL_IN_FILE("microscaling", encode_mx_ocp);
  static const std::vector<Method> all{
      {kAffine, "mlx", PACKMUL_IN_FILE("affine", encode_affine_mlx)},
      {kAffine, "metal", PACKMUL_IN_FILE("affine", encode_affine_metal)},
      {kAffine, "torchao", PACKMUL_IN_FILE("affine", encode_affine_torchao)},
      brevitas(kAffine, {"floor", "ceil", "round"}),
      {kAffine, "minmax", {encode_minmax}},
      searching(kAffine),
      {kInteger, "absmax", kAbsmax},
      {kInteger, "aqt", PACKMUL_IN_FILE("symmetric", encode_aqt)},
      brevitas(kInteger),
      searching(kInteger),
      {.family = kCodebook,
       .name = "bitsandbytes",
       .encoder = PACKMUL_IN_FILE("bitsandbytes", encode_codebook),
       .takes_rounding = true},
      searching(kCodebook),
      {kMx, "ocp", kOcp, {"floor", "ceil", "even", "rceil"}},
      {kMx, "torchao", kOcp, {"floor", "ceil", "even", "rceil"}},
      {kMx, "mlx", PACKMUL_IN_FILE("microscaling", encode_mx_mlx)},
      brevitas(kMx, {"floor", "ceil", "round"}),
      searching(kMx),
      {kNvfp4, "torchao", PACKMUL_IN_FILE("microscaling", encode_nvfp4_torchao)},
      {kNvfp4, "mlx", PACKMUL_IN_FILE("microscaling", encode_nvfp4_mlx)},
      searching(kNvfp4),
      {kFp8, "absmax", kAbsmax},
      searching(kFp8),
      {kGgml, "ggml", {encode_ggml}},
      searching(kGgml),
      {kGgmlFitted, "fit", {encode_fitted}},
      searching(kGgmlFitted),
  };
  return all;
}

const Method& find_method(std::string_view op, const Format& format, std::string_view name) {
  const std::vector<std::string_view> names = methods(format);
  const std::string_view chosen =
      names[name.empty() ? 0 : choose(op, concat(format.name, " method"), name, names)];
  return *std::find_if(all_methods().begin(), all_methods().end(), [&](const Method& method) {
    return method.family == format.family && method.name == chosen;
  });
}

ScaleRule find_scale_rule(std::string_view op, const Method& method, const Format& format,
                          std::string_view name) {
  if (name.empty()) return ScaleRule::kFloor;
  if (method.scale_rules.empty()) {
    fail(op, "method '", method.name, "' for ", format.name, " takes no scale_rule");
  }
  const size_t index = choose(op, concat(method.name, " scale_rule"), name, method.scale_rules);
  return static_cast<ScaleRule>(choose(op, "scale_rule", method.scale_rules[index], kRuleNames));
}

float largest_finite_magnitude(const ArrayView& w) {
  std::mutex mutex;
  float amax = 0;
  parallel_ranges(element_count(w.shape), 1, [&](int64_t begin, int64_t end) {
    std::vector<float> values(end - begin);
    read_floats(w.data, w.dtype, {begin, end - begin}, values.data());
    if (!is_finite(measure(values)))
      std::erase_if(values, [](float v) { return !std::isfinite(v); });
    const float local = values.empty() ? 0 : measure(values).amax;
    const std::scoped_lock lock(mutex);
    amax = std::max(amax, local);
  });
  return amax;
}

Constants tensor_constants(std::string_view op, const ArrayView& w, std::optional<float> given) {
  if (!given) return constants_for_peak(largest_finite_magnitude(w));
  if (!(*given >= kLowestTensorScale) || std::isinf(*given * kNvfp4Range)) {
    fail(op, "tensor_scale must be from ", kLowestTensorScale, " to 1e35, not ", *given);
  }
  return {.tensor_scale = *given, .tensor_range = *given * kNvfp4Range};
}

}  // namespace

Encoding Encoding::prepared_for(const ArrayView& w) const {
  Encoding prepared = *this;
  if (method->prepare != nullptr) prepared.importance = method->prepare(spec, w);
  return prepared;
}

Encoding make_encoding(std::string_view op, const ArrayView& w, std::string_view format_name,
                       const QuantizeOptions& options) {
  const Format& format = find_format(format_name);
  Spec spec = make_spec(op, format, w.shape, w.dtype, options.group_size, options.axis);
  if (options.scale_dtype) set_scale_dtype(op, spec, *options.scale_dtype);
  if (options.zero_point) set_zero_points(op, spec);
  validate(op, spec);
  const Method& usual = find_method(op, format, options.zero_point ? "minmax" : "");
  const Method& method = options.method.empty() ? usual : find_method(op, format, options.method);
  if (options.zero_point && &method != &usual && method.refine == nullptr) {
    fail(op, "zero_point takes the method 'minmax' or 'search', not '", method.name, "'");
  }
  Encoding encoding{.spec = std::move(spec),
                    .method = &method,
                    .default_method = &usual,
                    .scale_rule = find_scale_rule(op, method, format, options.scale_rule),
                    .allows_nan = format.has_nan_scale(),
                    .constants = {}};

  if (format.element == Element::kListed) encoding.codebook = &codebook_of(format);
  if (format.double_quant) {
    if (!method.takes_rounding && !options.rounding.empty()) {
      fail(op, "method '", method.name, "' takes no rounding");
    }
    constexpr std::array<std::string_view, 2> kRoundings{"nearest", "grid"};
    encoding.grid_rounding =
        !options.rounding.empty() && choose(op, "rounding", options.rounding, kRoundings) == 1;
  } else if (options.double_quant || !options.rounding.empty()) {
    fail(op, options.double_quant ? "double_quant" : "rounding",
         " is for nf4, fp4 and dynamic8, not ", format.name);
  }

  if (format.has_tensor_scale()) {
    encoding.constants = tensor_constants(op, w, options.tensor_scale);
  } else if (options.tensor_scale) {
    fail(op, "tensor_scale is for nvfp4, not ", format.name);
  }
  return encoding;
}

}  // namespace detail

std::vector<std::string_view> methods(const Format& format) {
  std::vector<std::string_view> names;
  for (const detail::Method& method : detail::all_methods()) {
    if (method.family == format.family) names.push_back(method.name);
  }
  return names;
}

}  // namespace packmul
