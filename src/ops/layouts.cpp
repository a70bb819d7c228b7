#include <array>

#include "layout/exchange.h"
#include "layout/spec_record.h"
#include "packmul/layout.h"
#include "tensor/packed.h"

namespace packmul {
namespace {

struct Layout {
  std::string_view name;
  detail::Exporter* write;
  detail::Importer* read;
  /// Whether its exporter knows of what version 2 of our layout brought.
  bool judges_all = false;
};

constexpr std::array kLayouts{
    Layout{"packmul", detail::export_packmul, detail::import_packmul, true},
    Layout{"mlx", detail::export_mlx, detail::import_mlx},
    Layout{"metal", detail::export_metal, detail::import_metal},
    Layout{"torchao", detail::export_torchao, detail::import_torchao},
    Layout{"torchao_legacy", detail::export_torchao_legacy, detail::import_torchao_legacy},
    Layout{"bitsandbytes", detail::export_bitsandbytes, detail::import_bitsandbytes},
    Layout{"gpt_oss", detail::export_gpt_oss, detail::import_gpt_oss},
    Layout{"aqt", detail::export_aqt, detail::import_aqt},
    Layout{"gguf", detail::export_gguf, detail::import_gguf, true},
    Layout{"gptq", detail::export_gptq, detail::import_gptq, true},
    Layout{"gptq_v2", detail::export_gptq_v2, detail::import_gptq_v2, true},
    Layout{"awq", detail::export_awq, detail::import_awq, true},
    Layout{"compressed-tensors", detail::export_compressed_tensors,
           detail::import_compressed_tensors, true},
    Layout{"fp8", detail::export_fp8, detail::import_fp8, true},
    Layout{"llm_int8", detail::export_llm_int8, detail::import_llm_int8, true},
};

const Layout& find_layout(std::string_view op, std::string_view name) {
  return kLayouts.at(detail::choose(op, "layout", name, layouts()));
}

void check_swizzle(std::string_view op, bool swizzled, const Layout& layout, const Format& format) {
  if (swizzled && (layout.name != "torchao" || !format.has_nan_scale())) {
    detail::fail(op, "swizzled_scales is for torchao's MX and NVFP4 tensors");
  }
}

void check_usual(std::string_view op, const detail::Spec& spec) {
  if (detail::layout_version(spec) == 1) return;
  const std::string& name = spec.format->name;
  detail::fail(op, "the layout can't hold ", name,
               spec.format->family >= Family::kGgml       ? ""
               : spec.is_ordered()                        ? " in act-order"
               : spec.scales.offset == Offset::kZeroPoint ? " with integer zero points"
               : spec.scales.super_group == kEachRow      ? " with a tensor scale for each row"
                                                          : " with 16-bit scales");
}

}  // namespace

std::vector<std::string_view> layouts() {
  std::vector<std::string_view> names;
  names.reserve(kLayouts.size());
  for (const Layout& layout : kLayouts) names.push_back(layout.name);
  return names;
}

Tensors to_tensors(const QuantizedTensor& q, std::string_view layout_name,
                   const ExportOptions& options) {
  const Layout& layout = find_layout("to_tensors", layout_name);
  const std::string op = detail::concat("to_tensors('", layout.name, "')");
  check_swizzle(op, options.swizzled_scales, layout, q.format());
  if (!layout.judges_all) check_usual(op, q.packed().spec());
  return layout.write({op, detail::unpack(q.packed()), options});
}

QuantizedTensor from_tensors(std::string_view layout_name, const TensorViews& tensors,
                             const ImportOptions& options) {
  const Layout& layout = find_layout("from_tensors", layout_name);
  const std::string op = detail::concat("from_tensors('", layout.name, "')");
  for (const auto& [name, tensor] : tensors) element_count(tensor.shape);
  if (options.group_rows && layout.name != "fp8" && layout.name != "compressed-tensors") {
    detail::fail(op, "group_rows is for the fp8 and compressed-tensors layouts");
  }
  const detail::Parts parts = layout.read({op, tensors, options});
  check_swizzle(op, options.swizzled_scales, layout, *parts.spec.format);
  return detail::pack(parts);
}

}  // namespace packmul
