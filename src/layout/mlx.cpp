// MLX's layout, and that of Transformers' Metal quantizer, which renames its offsets.
#include "layout/bitstream.h"
#include "layout/exchange.h"

namespace packmul::detail {
namespace {

constexpr std::string_view kMlxFormats = "affine1 to affine6, affine8, mxfp4, mxfp8_e4m3 and nvfp4";
constexpr std::string_view kMetalFormats = "affine2, affine4 and affine8";

bool in_mlx(const Format& format) {
  if (format.has_offset()) return format.bits != 7;
  return format.name == "mxfp4" || format.name == "mxfp8_e4m3" || format.name == "nvfp4";
}

bool in_metal(const Format& format) {
  return format.has_offset() && format.bits > 1 && 8 % format.bits == 0;
}

Tensors export_words(const Export& out, const std::string& offsets) {
  out.require_whole_groups();
  Tensors tensors{{"weight", pack_bits(out.parts.codes, out.format().bits, DType::kUInt32)},
                  {"scales", out.by_row(out.parts.scales)}};
  if (out.format().has_offset()) tensors[offsets] = out.by_row(out.parts.offsets);
  return tensors;
}

Parts import_words(const Import& in, const Format& format, std::string_view offsets) {
  // PyTorch programs often hold the words as int32.
  const ArrayView& words = in.get("weight");
  if (words.dtype != DType::kInt32) in.get("weight", DType::kUInt32);
  const ArrayView& scales = in.get("scales");
  if (scales.shape.empty()) fail(in.op, "'scales' must have an axis");
  const Spec spec = in.row_spec(format, "weight", format.bits, scales.shape.back(), scales.dtype);
  if (!in.options.shape && spec.shape.back() % spec.group_size != 0) {
    fail(in.op, "'weight' holds ", format.name, " of shape ", spec.shape,
         ", which is not whole groups of ", spec.group_size,
         "; check format= and group_size=, or give shape=");
  }
  Parts parts(spec);
  in.copy("scales", parts.scales);
  if (format.has_offset()) in.copy(offsets, parts.offsets);
  unpack_bits(words, format.bits, parts.codes);
  return parts;
}

}  // namespace

Tensors export_mlx(const Export& out) {
  out.require_format(in_mlx(out.format()), kMlxFormats);
  out.require_rank(2, SIZE_MAX);
  if (out.format().has_offset()) {
    out.require_group_size({32, 64, 128});
  } else {
    out.require_group_size({out.format().default_group_size});
  }
  Tensors tensors = export_words(out, "biases");
  if (out.parts.constants.tensor_scale != 1) {
    tensors["global_scale"] = scalar_tensor(out.parts.constants.tensor_range);
  }
  return tensors;
}

Parts import_mlx(const Import& in) {
  const Format& format = in.format();
  in.require_format(in_mlx(format), format, kMlxFormats);
  Parts parts = import_words(in, format, "biases");
  if (format.has_tensor_scale() && in.has("global_scale")) {
    const float range = in.number("global_scale");
    parts.constants = {.tensor_scale = range / kNvfp4Range, .tensor_range = range};
  }
  return parts;
}

Tensors export_metal(const Export& out) {
  out.require_format(in_metal(out.format()), kMetalFormats);
  out.require_rank(2, 2);
  out.require_multiple(32 / out.format().bits, "the codes in a word");
  return export_words(out, "qbiases");
}

Parts import_metal(const Import& in) {
  const Format& format = in.format();
  in.require_format(in_metal(format), format, kMetalFormats);
  return import_words(in, format, "qbiases");
}

}  // namespace packmul::detail
