// The MXFP4 experts of gpt-oss: `blocks` is [..., groups, 16] and `scales` is [..., groups].
#include "layout/bitstream.h"
#include "layout/exchange.h"

namespace packmul::detail {
namespace {

constexpr int64_t kGroup = 32;
constexpr int64_t kGroupBytes = 16;

// A checkpoint's own names, such as gate_up_proj_blocks, will do if only one fits.
std::string name_ending_in(const Import& in, const std::string& suffix) {
  std::string found;
  for (const auto& [name, tensor] : in.tensors) {
    if (name != suffix && !name.ends_with("_" + suffix)) continue;
    if (!found.empty())
      fail(in.op, "give one weight at a time, not '", found, "' and '", name, "'");
    found = name;
  }
  return found.empty() ? suffix : found;
}

}  // namespace

Tensors export_gpt_oss(const Export& out) {
  out.require_format(out.format().name == "mxfp4", "mxfp4");
  out.require_group_size({kGroup});
  out.require_whole_groups();
  const Array scales = out.by_row(out.parts.scales);
  Shape shape = scales.shape();
  shape.push_back(kGroupBytes);
  return {{"blocks", pack_bits(out.parts.codes, 4, DType::kUInt8).relabel(DType::kUInt8, shape)},
          {"scales", scales}};
}

Parts import_gpt_oss(const Import& in) {
  const Format& format = in.format("mxfp4");
  in.require_format(format.name == "mxfp4", format, "mxfp4");
  const std::string name = name_ending_in(in, "blocks");
  const ArrayView& blocks = in.get(name, DType::kUInt8);
  if (blocks.shape.size() < 2 || blocks.shape.back() != kGroupBytes) {
    fail(in.op, "'", name, "' must have shape [..., groups, 16], not ", blocks.shape);
  }
  Shape shape(blocks.shape.begin(), blocks.shape.end() - 1);
  shape.back() *= kGroup;
  Parts parts(in.recorded_spec(make_spec(in.op, format, shape, DType::kFloat32, kGroup, -1)));
  in.copy(name_ending_in(in, "scales"), parts.scales);
  unpack_bits(blocks, 4, parts.codes);
  return parts;
}

}  // namespace packmul::detail
