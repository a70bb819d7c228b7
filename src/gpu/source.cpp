// A kernel's source is the back end's thin layer, the variant's constants, the kernel's own files
// and an entry point. A format reaches it only as constants taken from its one declaration.
#include "gpu/source.h"

#include <cstddef>

#include "format/scales.h"
#include "format/spec.h"
#include "gpu/backend.h"
#include "gpu/embedded.h"

namespace packmul::detail::gpu {
namespace {

void write_variant(SourceWriter& out, const Variant& variant, int threads) {
  out.constant("kFloat32", DType::kFloat32);
  out.constant("kFloat16", DType::kFloat16);
  out.constant("kBFloat16", DType::kBFloat16);
  out.constant("kInt8", DType::kInt8);
  out.constant("kInt32", DType::kInt32);
  out.constant("kThreads", threads);
  out.constant("kDType", variant.dtype);
  out.constant("kRows", variant.rows);
  out.constant("kSpan", variant.span);
  out.constant("kOrdered", variant.ordered);
  out.constant("kPacked", variant.format != nullptr);
}

void write_format(SourceWriter& out, const Format& format) {
  const bool is_signed = format.element == Element::kSigned;
  const bool is_integer = is_signed || format.element == Element::kUnsigned;
  out.constant("kBits", format.bits);
  out.constant("kIsInteger", is_integer);
  out.constant("kIsListed", format.element == Element::kListed);
  out.constant("kZero", is_signed ? 1 << (format.bits - 1) : 0);
  out.constant("kHasOffset", format.has_offset());
  // The step of mxint4 and mxint8 is a negative power of two, and that of the others is 1.
  out.line("PACKMUL_CONSTANT float kUnit = 1.0F / ", is_signed ? 1 / format.table[1] : 1, ";");
  out.table("kTable", 1 << format.bits, [&](int code) { return bits_of(format.table[code]); });
}

void write_scales(SourceWriter& out, const Scales& scales) {
  out.constant("ScaleType", "kScaleType", scales.type);
  out.constant("ScaleType", "kSuperType", scales.super_type);
  out.constant("Offset", "kOffset", scales.offset);
  out.constant("kScaleBits", stored_bits(scales, Field::kScales));
  out.constant("kOffsetBits", stored_bits(scales, Field::kOffsets));
  out.constant("kSuperBits", stored_bits(scales, Field::kSuperScales));
  out.constant("kHasTensorScale", scales.super_group == kWholeTensor);
  out.constant("kTensorScaleAt", offsetof(Constants, tensor_scale));
  out.constant("kNestedOffsetAt", offsetof(Constants, nested_offset));
  const bool has_table = scales.type == ScaleType::kE4M3 || scales.type == ScaleType::kDynamic8;
  const ScaleDecoder decoder{scales, {}, dynamic_table().data()};
  out.table("kScaleTable", has_table ? 256 : 1,
            [&](int code) { return bits_of(decoder.number(scales.type, code)); });
}

}  // namespace

void SourceWriter::include(std::string_view path) {
  if (!included_.emplace(path).second) return;
  constexpr std::string_view kOurs = "#include \"";
  std::istringstream file{std::string(embedded_file(path))};
  for (std::string each; std::getline(file, each);) {
    if (each.starts_with(kOurs)) {
      include(each.substr(kOurs.size(), each.rfind('"') - kOurs.size()));
    } else if (!each.starts_with("#include") && each != "#pragma once" &&
               each.find("namespace packmul") == std::string::npos) {
      line(each);
    }
  }
}

std::string source_of(const Variant& variant, const Backend& backend) {
  const Kernel& kernel = backend[variant.kind];
  SourceWriter out;
  backend.write_prelude(out);
  out.line("namespace packmul {");
  out.include("packmul/kinds.h");
  write_variant(out, variant, backend.threads(variant));
  write_format(out, format_of(variant));
  write_scales(out, variant.scales);
  if (kernel.write_support != nullptr) kernel.write_support(out, variant);
  out.include(kernel.file);
  out.line("}  // namespace packmul");
  backend.write_entry(out, variant, kernel);
  return out.finish();
}

}  // namespace packmul::detail::gpu
