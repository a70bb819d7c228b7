// The layouts with a byte to a code: fine-grained FP8, and bitsandbytes' LLM.int8.
#include <cmath>
#include <utility>

#include "layout/blocks.h"

namespace packmul::detail {
namespace {

constexpr float kInt8Step = 1.0F / 127;

// LLM.int8 records a row's largest magnitude, and its scale is that times `kInt8Step`.
float magnitude_for(float scale) {
  const float guess = scale * 127;
  for (const float each : {guess, std::nextafter(guess, 0.0F), std::nextafter(guess, 2 * guess)}) {
    if (each * kInt8Step == scale) return each;
  }
  return guess;
}

}  // namespace

// The blocks are one row high.
Tensors export_fp8(const Export& out) {
  const std::string& name = out.format().name;
  out.require_format(name == "fp8_e4m3" || name == "mxfp8_e4m3", "fp8_e4m3 and mxfp8_e4m3");
  out.require_rank(2, 3);
  out.require_row_groups();
  out.require_own_order();
  return {{"weight", out.parts.codes}, {"weight_scale_inv", out.by_row(out.parts.scales)}};
}

Parts import_fp8(const Import& in) {
  constexpr std::string_view kScales = "weight_scale_inv";
  const Format& format = in.format(is_float(in.get(kScales).dtype) ? "fp8_e4m3" : "mxfp8_e4m3");
  in.require_format(format.name == "fp8_e4m3" || format.name == "mxfp8_e4m3", format,
                    "fp8_e4m3 and mxfp8_e4m3");
  Parts parts(spec_for_grid(in, format, in.get("weight", DType::kUInt8).shape, kScales));
  spread_grid(in, kScales, parts.spec, parts.scales);
  in.copy("weight", parts.codes);
  return parts;
}

Tensors export_llm_int8(const Export& out) {
  const Spec& spec = out.spec();
  out.require_format(out.format().name == "int8", "int8");
  out.require_rank(2, 2);
  out.require_row_groups();
  out.require_own_order();
  if (spec.group_size < spec.shape[1] || spec.shape[1] == 0) {
    fail(out.op, "the layout has one scale for each row, not groups of ", spec.group_size);
  }
  const Array magnitudes(DType::kFloat32, {spec.shape[0]});
  const std::span values(magnitudes.data<float>(), magnitudes.size());
  read_floats(out.parts.scales.data(), spec.scale_dtype(), {0, spec.shape[0]}, values.data());
  for (float& value : values) {
    const float scale = std::exchange(value, magnitude_for(value));
    if (value * kInt8Step != scale) {
      fail(out.op, "the layout records 127 times each scale, which would change ", scale);
    }
  }
  return {{"weight", out.parts.codes.relabel(DType::kInt8, spec.shape)}, {"SCB", magnitudes}};
}

Parts import_llm_int8(const Import& in) {
  const Format& format = in.format("int8");
  in.require_format(format.name == "int8", format, "int8");
  const ArrayView& codes = in.get("weight", DType::kInt8);
  if (codes.shape.size() != 2) fail(in.op, "'weight' must have 2 axes, not shape ", codes.shape);
  if (in.has("weight_format")) {
    const ArrayView& tiling = in.get("weight_format", DType::kUInt8);
    if (element_count(tiling.shape) != 1 || load<uint8_t>(tiling.data) != 0) {
      fail(in.op, "'weight_format' names one of bitsandbytes' old GPU tilings, which are not read");
    }
  }
  const ArrayView& magnitudes = in.get("SCB", DType::kFloat32, {codes.shape[0]});
  Parts parts(
      in.recorded_spec(make_spec(in.op, format, codes.shape, DType::kFloat32, kWholeRow, -1)));
  for (int64_t row = 0; row < parts.scales.size(); ++row) {
    parts.scales.data<float>()[row] = load<float>(magnitudes.data, row) * kInt8Step;
  }
  copy_bytes(parts.codes.data(), codes.data, parts.codes.nbytes());
  return parts;
}

}  // namespace packmul::detail
