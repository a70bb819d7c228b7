// Which methods serve which formats, and the options that each takes.
#include <algorithm>
#include <cmath>
#include <mutex>
#include <vector>

#include "encode/elements.h"
#include "encode/groups.h"

namespace packmul {
namespace detail {
namespace {

struct Method {
  Family family;
  std::string_view name;
  Encoder* encoder;
  std::vector<std::string_view> scale_rules = {};
};

// In the order of ScaleRule.
constexpr std::array<std::string_view, 5> kRuleNames{"floor", "ceil", "even", "rceil", "round"};

// The first method of a family is its default.
const std::vector<Method>& all_methods() {
  static const std::vector<Method> all{
      {Family::kAffine, "mlx", encode_affine_mlx},
      {Family::kAffine, "metal", encode_affine_metal},
      {Family::kAffine, "torchao", encode_affine_torchao},
      {Family::kAffine, "brevitas", encode_brevitas, {"floor", "ceil", "round"}},
      {Family::kAffine, "search", encode_search},
      {Family::kInteger, "absmax", encode_absmax},
      {Family::kInteger, "aqt", encode_aqt},
      {Family::kInteger, "brevitas", encode_brevitas},
      {Family::kInteger, "search", encode_search},
      {Family::kCodebook, "bitsandbytes", encode_codebook},
      {Family::kCodebook, "search", encode_search},
      {Family::kMx, "ocp", encode_mx_ocp, {"floor", "ceil", "even", "rceil"}},
      {Family::kMx, "torchao", encode_mx_ocp, {"floor", "ceil", "even", "rceil"}},
      {Family::kMx, "mlx", encode_mx_mlx},
      {Family::kMx, "brevitas", encode_brevitas, {"floor", "ceil", "round"}},
      {Family::kMx, "search", encode_search},
      {Family::kNvfp4, "torchao", encode_nvfp4_torchao},
      {Family::kNvfp4, "mlx", encode_nvfp4_mlx},
      {Family::kNvfp4, "search", encode_search},
      {Family::kFp8, "absmax", encode_absmax},
      {Family::kFp8, "search", encode_search},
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

Encoding make_encoding(std::string_view op, const ArrayView& w, std::string_view format_name,
                       const QuantizeOptions& options) {
  const Format& format = find_format(format_name);
  const Method& method = find_method(op, format, options.method);
  Encoding encoding{
      .spec = make_spec(op, format, w.shape, w.dtype, options.group_size, options.axis),
      .encoder = method.encoder,
      .default_encoder = find_method(op, format, "").encoder,
      .scale_rule = find_scale_rule(op, method, format, options.scale_rule),
      .allows_nan = format.has_nan_scale(),
      .constants = {}};

  if (format.family == Family::kCodebook) {
    if (method.encoder == encode_search && !options.rounding.empty()) {
      fail(op, "method 'search' takes no rounding");
    }
    encoding.codebook = &codebook_of(format);
    constexpr std::array<std::string_view, 2> kRoundings{"nearest", "grid"};
    encoding.grid_rounding =
        !options.rounding.empty() && choose(op, "rounding", options.rounding, kRoundings) == 1;
  } else if (options.double_quant || !options.rounding.empty()) {
    fail(op, options.double_quant ? "double_quant" : "rounding",
         " is for nf4, fp4 and dynamic8, not ", format.name);
  }

  if (format.family == Family::kNvfp4) {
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
