// compressed-tensors. Integers are in `weight_packed` as row streams of offset binary, or a byte
// each in `weight`, as FP8 is. The 4-bit floats are two to a byte of `weight_packed`.
#include <algorithm>
#include <cmath>

#include "layout/bitstream.h"
#include "layout/blocks.h"
#include "layout/integers.h"

namespace packmul::detail {
namespace {

constexpr DType kWord = DType::kInt32;
constexpr std::string_view kHeld = "intN, affineN with zero points, fp8_e4m3, mxfp4 and nvfp4";

bool is_integer(const Format& format) {
  return format.family == Family::kInteger || format.family == Family::kAffine;
}

bool is_held(const Format& format) {
  return is_integer(format) || format.name == "fp8_e4m3" || format.name == "mxfp4" ||
         format.name == "nvfp4";
}

// The layout divides by its global scale, and we multiply by a tensor scale.
float global_scale(const Export& out) {
  const Array& by_row = out.parts.super_scales;
  const std::span scales(by_row.data<float>(), by_row.size());
  const float scale = scales.empty() ? out.parts.constants.tensor_scale : scales.front();
  if (!std::all_of(scales.begin(), scales.end(), [=](float each) { return each == scale; })) {
    fail(out.op, "the layout has one tensor scale for a matrix, but this has several");
  }
  const float guess = 1 / scale;
  for (const float each : {guess, std::nextafter(guess, 0.0F), std::nextafter(guess, 2 * guess)}) {
    if (1 / each == scale) return each;
  }
  return guess;
}

// Before release 0.18, no code crossed from one word to the next. Short rows fit either way.
Shape whole_words(const Shape& codes, int bits) {
  return {codes[0], ceil_div(codes[1], 32 / bits)};
}

bool shows_whole_words(const Shape& words, const Shape& codes, int bits) {
  return words == whole_words(codes, bits) && words != stream_shape(codes, bits, kWord);
}

// `are_whole` is for when another tensor has shown it.
void unpack_words(const Import& in, const std::string& name, const ArrayView& words, int bits,
                  const Array& codes, bool are_whole = false) {
  if (!are_whole && !shows_whole_words(words.shape, codes.shape(), bits)) {
    check_shape(in.op, name, words.shape, stream_shape(codes.shape(), bits, kWord));
    unpack_bits(words, bits, codes);
    return;
  }
  check_shape(in.op, name, words.shape, whole_words(codes.shape(), bits));
  const int64_t length = codes.shape()[1];
  const int64_t per_word = 32 / bits;
  for (int64_t i = 0, count = codes.size(); i < count; ++i) {
    const auto word =
        load<uint32_t>(words.data, i / length * words.shape[1] + i % length / per_word);
    codes.data<uint8_t>()[i] = word >> i % length % per_word * bits & ((1U << bits) - 1);
  }
}

// From signed bytes to offset binary in `bits`, in place.
void narrow_bytes(const Import& in, std::string_view name, int bits, const Array& bytes) {
  const int middle = 1 << (bits - 1);
  int beyond = 0;
  for (uint8_t& byte : std::span(bytes.data<uint8_t>(), bytes.size())) {
    byte = static_cast<uint8_t>(byte + middle);
    beyond |= byte >> bits;
  }
  if (beyond != 0) fail(in.op, "'", name, "' has values that don't fit ", bits, " bits");
}

Shape packed_shape(const Import& in, int bits) {
  const ArrayView& words = in.get("weight_packed", kWord);
  if (words.shape.size() != 2) fail(in.op, "'weight_packed' must have 2 axes, not ", words.shape);
  const int64_t most = element_count({words.shape[1], 32}) / bits;
  if (!in.has("weight_shape")) return in.options.shape.value_or(Shape{words.shape[0], most});
  check_shape(in.op, "'weight_shape'", in.get("weight_shape").shape, {2});
  return read_integers(in.op, "'weight_shape'", in.get("weight_shape"));
}

void read_zero_points(const Import& in, const Parts& parts) {
  constexpr std::string_view kName = "weight_zero_point";
  const int bits = parts.spec.format->bits;
  const ArrayView& stored = in.get(kName);
  if (stored.dtype == kWord && stored.shape.size() == 2) {
    const Shape& shape = parts.offsets.shape();
    const Array by_group(DType::kUInt8, {shape[1], shape[0]});
    const bool are_whole = in.has("weight_packed") &&
                           shows_whole_words(in.get("weight_packed").shape, parts.spec.shape, bits);
    unpack_words(in, "transposed, 'weight_zero_point'", transposed(stored).view(), bits, by_group,
                 are_whole);
    copy_bytes(parts.offsets.data(), transposed(by_group.view()).data(), by_group.nbytes());
    return;
  }
  spread_grid(in, kName, parts.spec, parts.offsets.relabel(DType::kInt8, parts.offsets.shape()));
  narrow_bytes(in, kName, bits, parts.offsets);
}

Parts import_integers(const Import& in, const Format& format) {
  const bool packed = in.has("weight_packed");
  const Shape shape = packed ? packed_shape(in, format.bits) : in.get("weight", DType::kInt8).shape;
  if (shape.size() != 2) fail(in.op, "the weight must have 2 axes, not shape ", shape);
  if (packed) {
    const Shape& words = in.get("weight_packed").shape;
    if (shape[0] != words[0] || shape[1] < 0 || shape[1] > words[1] * 32 / format.bits) {
      fail(in.op, "'weight_packed', of shape ", words, ", can't hold ", format.name, " of shape ",
           shape);
    }
  }
  Spec spec = spec_for_grid(in, format, shape, "weight_scale");
  if (format.has_offset()) set_zero_points(in.op, spec);
  Parts parts(spec);
  spread_grid(in, "weight_scale", spec, parts.scales);
  if (packed) {
    unpack_words(in, "'weight_packed'", in.get("weight_packed"), format.bits, parts.codes);
  } else {
    in.copy("weight", parts.codes.relabel(DType::kInt8, shape));
    narrow_bytes(in, "weight", format.bits, parts.codes);
  }
  if (format.has_offset()) {
    read_zero_points(in, parts);
  } else {
    flip_signs(parts.codes, format.bits);
  }
  return parts;
}

Parts import_floats(const Import& in, const Format& format) {
  const ArrayView& stream = in.get(format.bits == 8 ? "weight" : "weight_packed", DType::kUInt8);
  Shape shape = stream.shape;
  if (!shape.empty()) shape.back() = element_count({shape.back(), 8 / format.bits});
  Parts parts(spec_for_grid(in, format, shape, "weight_scale"));
  spread_grid(in, "weight_scale", parts.spec, parts.scales);
  unpack_bits(stream, format.bits, parts.codes);
  if (format.has_tensor_scale()) {
    const float global = in.number("weight_global_scale");
    if (!std::isnormal(global) || global < 0 || std::isinf(kNvfp4Range / global)) {
      fail(in.op, "'weight_global_scale' must be positive, not ", global);
    }
    parts.constants = {.tensor_scale = 1 / global, .tensor_range = kNvfp4Range / global};
  }
  return parts;
}

}  // namespace

Tensors export_compressed_tensors(const Export& out) {
  const Format& format = out.format();
  const Spec& spec = out.spec();
  out.require_format(is_held(format), kHeld);
  out.require_rank(2, 2);
  out.require_row_groups();
  Tensors tensors{{"weight_scale", out.by_row(out.parts.scales)}};
  if (spec.is_ordered()) tensors["weight_g_idx"] = group_indices(out);
  if (is_integer(format)) {
    const ZeroPointed plain = zero_pointed(out);
    tensors["weight_packed"] = pack_bits(plain.codes, format.bits, kWord);
    tensors["weight_shape"] = Array(ArrayView{spec.shape.data(), DType::kInt64, {2}});
    if (format.has_offset()) {
      tensors["weight_zero_point"] =
          transposed(pack_bits(transposed(plain.zeros.view()), format.bits, kWord).view());
    }
  } else if (format.bits == 8) {
    tensors["weight"] = codes_in_order(out.parts);
  } else {
    out.require_group_size({format.default_group_size});
    out.require_whole_groups();
    tensors["weight_packed"] = pack_bits(codes_in_order(out.parts), 4, DType::kUInt8);
  }
  if (format.has_tensor_scale()) {
    tensors["weight_global_scale"] = scalar_tensor(global_scale(out), {1});
  }
  return tensors;
}

Parts import_compressed_tensors(const Import& in) {
  const Format& format = in.format();
  in.require_format(is_held(format), format, kHeld);
  if (!format.has_offset() && in.has("weight_zero_point")) {
    const ArrayView& zeros = in.get("weight_zero_point");
    const std::span bytes(static_cast<const uint8_t*>(zeros.data),
                          element_count(zeros.shape) * size_of(zeros.dtype));
    if (std::any_of(bytes.begin(), bytes.end(), [](uint8_t byte) { return byte != 0; })) {
      fail(in.op, format.name, " is symmetric, but 'weight_zero_point' is not zero");
    }
  }
  Parts parts = is_integer(format) ? import_integers(in, format) : import_floats(in, format);
  if (in.has("weight_g_idx") && parts.spec.shape.size() == 2) {
    // Without act-order, some releases store it all the same, as -1s.
    const auto groups = read_integers(in.op, "'weight_g_idx'", in.get("weight_g_idx"));
    if (!std::all_of(groups.begin(), groups.end(), [](int64_t group) { return group == -1; })) {
      apply_group_indices(in, "weight_g_idx", parts);
    }
  }
  return parts;
}

}  // namespace packmul::detail
