// torchao's layouts: Metal lowbit, in its current and its legacy (0.7 to 0.11) form, and its MX
// and NVFP4 tensors.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "layout/bitstream.h"
#include "layout/exchange.h"

namespace packmul::detail {
namespace {

constexpr std::string_view kLowbitFormats = "affine1 to affine7";
constexpr std::string_view kAllFormats = "affine1 to affine7, the MX floats and nvfp4";

bool is_lowbit(const Format& format) { return format.has_offset() && format.bits < 8; }

bool is_microscaled(const Format& format) {
  return format.has_nan_scale() && format.element == Element::kMinifloat;
}

Array transposed(const ArrayView& matrix) {
  const int64_t rows = matrix.shape[0];
  const int64_t columns = matrix.shape[1];
  const int64_t size = size_of(matrix.dtype);
  Array result(matrix.dtype, {columns, rows});
  for (int64_t i = 0; i < rows * columns; ++i) {
    copy_bytes(result.data() + (i % columns * rows + i / columns) * size,
               static_cast<const std::byte*>(matrix.data) + i * size, size);
  }
  return result;
}

// Where the legacy packing keeps bit `bit` of code `code`, among the bits of eight codes.
int legacy_position(int bits, int code, int bit) {
  switch (bits) {
    case 3:
    case 5: return bit == bits - 1 ? code : 8 + code * (bits - 1) + bit;
    case 6: return code / 4 * 24 + (bit >= 4 ? code % 4 * 2 + bit - 4 : 8 + code % 4 * 4 + bit);
    case 7: return code < 7 ? code * 8 + bit : bit * 8 + 7;
    default: return code * bits + bit;
  }
}

// Converts whole units of eight codes between the bit stream and the legacy packing.
Array reorder_legacy(const ArrayView& from, int bits, bool to_legacy) {
  std::vector<std::array<uint64_t, 256>> moved(bits);  // for each byte of a unit, by its value
  for (int plain = 0; plain < 8 * bits; ++plain) {
    const int legacy = legacy_position(bits, plain / bits, plain % bits);
    const int source = to_legacy ? plain : legacy;
    for (uint64_t value = 0; value < 256; ++value) {
      moved[source / 8][value] |= (value >> source % 8 & 1) << (to_legacy ? legacy : plain);
    }
  }
  Array result(from.dtype, from.shape);
  for (int64_t at = 0, end = result.nbytes(); at < end; at += bits) {
    uint64_t unit = 0;
    for (int byte = 0; byte < bits; ++byte)
      unit |= moved[byte][load<uint8_t>(from.data, at + byte)];
    copy_bytes(result.data() + at, &unit, bits);
  }
  return result;
}

Tensors export_lowbit(const Export& out) {
  out.require_rank(2, 2);
  out.require_row_groups();
  out.require_group_size({32, 64, 128, 256});
  out.require_multiple(8, "the codes in a unit");
  return {{"packed_weights", pack_bits(out.parts.codes, out.format().bits, DType::kUInt8)},
          {"weight_scales", out.by_row(out.parts.scales)},
          {"weight_zeros", out.by_row(out.parts.offsets)}};
}

void check_matrix(const Import& in, std::string_view name) {
  const Shape& shape = in.get(name).shape;
  if (shape.size() != 2) fail(in.op, "'", name, "' must have 2 axes, not shape ", shape);
}

Parts import_lowbit(const Import& in, const Format& format) {
  const ArrayView& packed = in.get("packed_weights", DType::kUInt8);
  check_matrix(in, "packed_weights");
  check_matrix(in, "weight_scales");
  const ArrayView& scales = in.get("weight_scales");
  const Spec spec =
      in.row_spec(format, "packed_weights", format.bits, scales.shape[1], scales.dtype);
  // The last group may be short here, so the shapes tell the group size only if they divide into
  // one that torchao uses.
  const auto size = static_cast<uint64_t>(spec.group_size);
  const bool certain = std::has_single_bit(size) && spec.shape[1] % spec.group_size == 0;
  if (!in.options.group_size && !certain) {
    fail(in.op, "the layout does not record the group size, so give group_size=");
  }
  Parts parts(spec);
  in.copy("weight_scales", parts.scales);
  in.copy("weight_zeros", parts.offsets);
  unpack_bits(packed, format.bits, parts.codes);
  return parts;
}

// NVIDIA's order for scales: tiles of 128 rows by 4 columns, padded with zeros.
struct Swizzle {
  explicit Swizzle(const Shape& scales)
      : rows(element_count({scales.begin(), scales.end() - 1})), columns(scales.back()) {}

  Shape shape() const { return {32 * ceil_div(rows, 128), 16 * ceil_div(columns, 4)}; }

  int64_t position(int64_t index) const {
    const int64_t row = index / columns;
    const int64_t column = index % columns;
    return (row / 128 * ceil_div(columns, 4) + column / 4) * 512 + row % 32 * 16 +
           row % 128 / 32 * 4 + column % 4;
  }

  int64_t rows;
  int64_t columns;
};

// FP6 takes a whole byte.
int stored_bits(const Format& format) { return format.bits == 4 ? 4 : 8; }

Tensors export_microscaled(const Export& out) {
  out.require_whole_groups();
  out.require_multiple(8 / stored_bits(out.format()), "the codes in a byte");
  if (out.format().has_tensor_scale()) out.require_group_size({16});
  Array scales = out.by_row(out.parts.scales);
  if (out.options.swizzled_scales) {
    const Swizzle swizzle(scales.shape());
    const Array tiled(DType::kUInt8, swizzle.shape());
    std::memset(tiled.data(), 0, tiled.nbytes());
    for (int64_t i = 0, count = scales.size(); i < count; ++i) {
      tiled.data()[swizzle.position(i)] = scales.data()[i];
    }
    scales = tiled;
  }
  Tensors tensors{{"qdata", pack_bits(out.parts.codes, stored_bits(out.format()), DType::kUInt8)},
                  {"scale", scales}};
  if (out.parts.constants.tensor_scale != 1) {
    tensors["per_tensor_scale"] = scalar_tensor(out.parts.constants.tensor_scale);
  }
  return tensors;
}

Parts import_microscaled(const Import& in, const Format& format) {
  const ArrayView& data = in.get("qdata", DType::kUInt8);
  const ArrayView& scales = in.get("scale", DType::kUInt8);
  if (scales.shape.empty()) fail(in.op, "'scale' must have an axis");
  // Swizzled scales have a multiple of 16 columns, and must not pass for small groups.
  const bool swizzled = in.options.swizzled_scales;
  const bool infer = !swizzled && scales.shape.back() % 16 != 0;
  Parts parts(in.row_spec(format, "qdata", stored_bits(format),
                          infer ? std::optional(scales.shape.back()) : std::nullopt,
                          DType::kUInt8));
  if (swizzled) {
    const Swizzle swizzle(parts.scales.shape());
    in.get("scale", DType::kUInt8, swizzle.shape());
    for (int64_t i = 0, count = parts.scales.size(); i < count; ++i) {
      parts.scales.data()[i] = load<std::byte>(scales.data, swizzle.position(i));
    }
  } else {
    in.copy("scale", parts.scales);
  }
  unpack_bits(data, stored_bits(format), parts.codes);
  const uint8_t* codes = parts.codes.data<uint8_t>();
  const uint8_t* end = codes + (format.bits == 6 ? parts.codes.size() : 0);
  if (const uint8_t* bad = std::find_if(codes, end, [](uint8_t code) { return code > 63; });
      bad != end) {
    fail(in.op, "'qdata' has ", int{*bad}, " at index ", unravel(bad - codes, parts.spec.shape),
         ", which is no 6-bit code");
  }
  if (format.has_tensor_scale() && in.has("per_tensor_scale")) {
    const float scale = in.number("per_tensor_scale");
    parts.constants = {.tensor_scale = scale, .tensor_range = scale * kNvfp4Range};
  }
  return parts;
}

}  // namespace

Tensors export_torchao(const Export& out) {
  out.require_format(is_lowbit(out.format()) || is_microscaled(out.format()), kAllFormats);
  return is_lowbit(out.format()) ? export_lowbit(out) : export_microscaled(out);
}

Parts import_torchao(const Import& in) {
  const Format& format = in.format();
  in.require_format(is_lowbit(format) || is_microscaled(format), format, kAllFormats);
  return is_lowbit(format) ? import_lowbit(in, format) : import_microscaled(in, format);
}

Tensors export_torchao_legacy(const Export& out) {
  out.require_format(is_lowbit(out.format()), kLowbitFormats);
  Tensors tensors = export_lowbit(out);
  for (auto& [name, tensor] : tensors) {
    tensor = name == "packed_weights" ? reorder_legacy(tensor.view(), out.format().bits, true)
                                      : transposed(tensor.view());
  }
  return tensors;
}

Parts import_torchao_legacy(const Import& in) {
  const Format& format = in.format();
  in.require_format(is_lowbit(format), format, kLowbitFormats);
  for (const char* name : {"packed_weights", "weight_scales", "weight_zeros"})
    check_matrix(in, name);
  const ArrayView& packed = in.get("packed_weights", DType::kUInt8);
  if (packed.shape[1] % format.bits != 0) {
    fail(in.op, "the rows of 'packed_weights', of shape ", packed.shape,
         ", are not whole units of eight ", format.bits, "-bit codes");
  }
  const Array stream = reorder_legacy(packed, format.bits, false);
  const Array scales = transposed(in.get("weight_scales"));
  const Array zeros = transposed(in.get("weight_zeros"));
  const TensorViews current{{"packed_weights", stream.view()},
                            {"weight_scales", scales.view()},
                            {"weight_zeros", zeros.view()}};
  return import_lowbit({concat(in.op, ", with scales transposed"), current, in.options}, format);
}

}  // namespace packmul::detail
