// bitsandbytes' layouts: the tensors of a 4-bit checkpoint, and the state of dynamic 8-bit.
#include <cmath>
#include <cstring>
#include <limits>

#include "base/threads.h"
#include "layout/exchange.h"
#include "layout/json.h"

namespace packmul::detail {
namespace {

constexpr std::string_view kFormats = "nf4, fp4 and dynamic8";
constexpr std::string_view kState = "weight.quant_state.bitsandbytes__";

// The first code of a pair is the high nibble. An odd tensor ends with the code of zero.
Array pack_nibbles(const Parts& parts) {
  const int64_t count = parts.codes.size();
  Array bytes(DType::kUInt8, {ceil_div(count, 2), 1});
  const uint8_t* codes = parts.codes.data<uint8_t>();
  auto* pairs = bytes.data<uint8_t>();
  parallel_ranges(count / 2, 1, [=](int64_t begin, int64_t end) {
    const uint8_t* __restrict from = codes;
    uint8_t* __restrict to = pairs;
    for (int64_t i = begin; i < end; ++i)
      to[i] = static_cast<uint8_t>(from[2 * i] << 4 | from[2 * i + 1]);
  });
  if (count % 2 != 0) {
    const auto zero = std::find(parts.table.begin(), parts.table.end(), 0.0F) - parts.table.begin();
    pairs[count / 2] = static_cast<uint8_t>(codes[count - 1] << 4 | zero);
  }
  return bytes;
}

void unpack_nibbles(const uint8_t* pairs, const Array& into) {
  const int64_t count = into.size();
  auto* codes = into.data<uint8_t>();
  parallel_ranges(count / 2, 1, [=](int64_t begin, int64_t end) {
    const uint8_t* __restrict from = pairs;
    uint8_t* __restrict to = codes;
    for (int64_t i = begin; i < end; ++i) {
      to[2 * i] = from[i] >> 4;
      to[2 * i + 1] = from[i] & 15;
    }
  });
  if (count % 2 != 0) codes[count - 1] = pairs[count / 2] >> 4;
}

Array quant_state(const Parts& parts) {
  const Spec& spec = parts.spec;
  RecordWriter state;
  state.add("quant_type", spec.format->name)
      .add("blocksize", spec.group_size)
      .add("dtype", std::string(name_of(spec.dtype)))
      .add("shape", spec.shape);
  if (spec.is_nested()) {
    state.add("nested_blocksize", spec.scales.super_group)
        .add("nested_dtype", std::string("float32"))
        .add("nested_offset", double{parts.constants.nested_offset});
  }
  return state.finish();
}

void import_scales(const Import& in, const std::string& prefix, Parts& parts) {
  in.copy(prefix + "absmax", parts.scales);
  if (parts.spec.is_nested()) {
    in.copy(prefix + "nested_absmax", parts.super_scales);
    parts.nested_table = in.table(prefix + "nested_quant_map");
    parts.spec.own_nested_table = parts.nested_table != dynamic_table();
  }
}

Parts import_8bit(const Import& in) {
  const Format& format = in.format("dynamic8");
  if (format.name != "dynamic8") {
    if (format.element == Element::kListed) in.get(concat(kState, format.name));
    in.require_format(false, format, kFormats);
  }
  const ArrayView& codes = in.get("codes", DType::kUInt8);
  Spec spec =
      make_spec(in.op, format, codes.shape, DType::kFloat32, in.options.group_size, std::nullopt);
  if (in.has("nested_absmax")) {
    nest(in.op, spec, spec.group_size);
  }
  Parts parts(in.recorded_spec(spec));
  in.copy("codes", parts.codes);
  import_scales(in, "", parts);
  parts.table = in.table("quant_map");
  parts.spec.own_table = parts.table != format.table;
  if (spec.is_nested()) parts.constants.nested_offset = in.number("nested_offset");
  return parts;
}

// The stored 16-entry table is not read, because bitsandbytes' own decoders don't read it.
Parts import_4bit(const Import& in, const Format& format) {
  const std::string name = concat(kState, format.name);
  const std::string op = concat(in.op, ": '", name, "'");
  const Record state(op, in.get(name));
  if (state.string("quant_type") != format.name) {
    fail(op, "records the quant_type ", state.string("quant_type"));
  }
  Spec spec = make_spec(op, format, state.shape("shape"), state.float_type("dtype"),
                        state.integer("blocksize"), std::nullopt);
  float nested_offset = 0;
  if (state.has("nested_blocksize")) {
    nest(op, spec, state.integer("nested_blocksize"));
    const double offset = state.number("nested_offset");
    if (std::abs(offset) > std::numeric_limits<float>::max()) {
      fail(op, "nested_offset ", offset, " is beyond float32");
    }
    nested_offset = static_cast<float>(offset);
  }
  spec = in.recorded_spec(spec);

  // `quant_storage` may have relabelled the bytes as any type.
  const ArrayView& weight = in.get("weight");
  const int64_t bytes = element_count(weight.shape) * size_of(weight.dtype);
  if (const int64_t needed = ceil_div(element_count(spec.shape), 2); bytes != needed) {
    fail(in.op, "'weight' has ", bytes, " bytes, but the recorded shape ", spec.shape, " takes ",
         needed);
  }
  Parts parts(spec);
  parts.constants.nested_offset = nested_offset;
  import_scales(in, "weight.", parts);
  unpack_nibbles(static_cast<const uint8_t*>(weight.data), parts.codes);
  return parts;
}

}  // namespace

Tensors export_bitsandbytes(const Export& out) {
  const Parts& parts = out.parts;
  const Spec& spec = parts.spec;
  out.require_format(out.format().element == Element::kListed, kFormats);
  if (const Grouping grouping(spec); spec.axis && grouping.outer * grouping.inner > 1) {
    out.require_whole_groups();
  }
  const bool four_bits = out.format().bits == 4;
  const std::string prefix = four_bits ? "weight." : "";
  Tensors tensors{
      {prefix + "absmax", parts.scales.relabel(spec.scale_dtype(), {parts.scales.size()})},
      {prefix + "quant_map",
       Array(ArrayView{parts.table.data(), DType::kFloat32, {int64_t{1} << out.format().bits}})}};
  if (spec.is_nested()) {
    tensors[prefix + "nested_absmax"] = parts.super_scales;
    tensors[prefix + "nested_quant_map"] = table_tensor(parts.nested_table);
  }
  if (four_bits) {
    out.require_group_size({32, 64, 128, 256, 512, 1024, 2048, 4096});
    tensors["weight"] = pack_nibbles(parts);
    tensors[concat(kState, out.format().name)] = quant_state(parts);
  } else {
    tensors["codes"] = parts.codes;
    if (spec.is_nested()) {
      if (spec.scales.super_group != spec.group_size) {
        fail(out.op, "the layout nests 8-bit scales in groups of ", spec.group_size, ", not ",
             spec.scales.super_group);
      }
      tensors["nested_offset"] = scalar_tensor(parts.constants.nested_offset, {1});
    }
  }
  return tensors;
}

Parts import_bitsandbytes(const Import& in) {
  for (const char* name : {"nf4", "fp4"}) {
    if (in.has(concat(kState, name))) return import_4bit(in, find_format(name));
  }
  if (in.options.format.empty() && !in.has("codes")) {
    fail(in.op, "the tensor '", kState, "nf4' (or fp4) is missing");
  }
  return import_8bit(in);
}

}  // namespace packmul::detail
