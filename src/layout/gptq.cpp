// GPTQ and AWQ. Both store a layer as [inputs, outputs], with `scales` and `qzeros` by group.
// GPTQ's `qweight` strings each output's codes down a column of words, and AWQ's each input's
// along a row.
#include <algorithm>
#include <array>

#include "layout/bitstream.h"
#include "layout/integers.h"

namespace packmul::detail {
namespace {

constexpr DType kWord = DType::kInt32;

void require_gptq_bits(std::string_view op, const Format& format) {
  if (format.bits == 1 || (format.bits > 4 && format.bits < 8)) {
    fail(op, "the layout holds 2, 3, 4 or 8 bits, not ", format.name);
  }
}

// Version 1 stores each zero point less one. Where fields fill a word, its writer subtracts from
// the whole word, so that a zero borrows from its neighbour.
Array shifted_zeros(const ArrayView& stream, int bits, int64_t outputs, int step) {
  if (bits == 3) {
    const Array zeros(DType::kUInt8, {stream.shape[0], outputs});
    unpack_bits(stream, bits, zeros);
    for (uint8_t& zero : std::span(zeros.data<uint8_t>(), zeros.size())) zero = (zero + step) & 7;
    return pack_bits(zeros, bits, kWord);
  }
  Array words(stream);
  const uint32_t ones = UINT32_MAX / ((1U << bits) - 1);
  for (uint32_t& word : std::span(words.data<uint32_t>(), words.size())) word += step * ones;
  return words;
}

Tensors export_version(const Export& out, int version) {
  const ZeroPointed plain = zero_pointed(out);
  const int bits = out.format().bits;
  require_gptq_bits(out.op, out.format());
  const int64_t unit = bits == 3 ? 32 : 32 / bits;
  const int64_t outputs = out.spec().shape[0];
  if (outputs % unit != 0 || out.spec().shape[1] % unit != 0) {
    fail(out.op, "the layout needs both lengths to be multiples of ", unit, ", but the shape is ",
         out.spec().shape);
  }
  const Array zeros = pack_bits(transposed(plain.zeros.view()), bits, kWord);
  return {{"qweight", transposed(pack_bits(plain.codes, bits, kWord).view())},
          {"qzeros", version == 1 ? shifted_zeros(zeros.view(), bits, outputs, -1) : zeros},
          {"scales", transposed(out.by_row(out.parts.scales).view())},
          {"g_idx", group_indices(out)}};
}

const ArrayView& matrix(const Import& in, std::string_view name) {
  const ArrayView& tensor = in.get(name);
  if (tensor.shape.size() != 2) fail(in.op, "'", name, "' must have 2 axes, not ", tensor.shape);
  return tensor;
}

// With its scales, and room for the rest. `format` may be `intN`, for symmetric zero points.
Parts begin(const Import& in, const Format& format, int64_t inputs) {
  in.require_format(format.family == Family::kAffine || format.family == Family::kInteger, format,
                    "integers");
  const ArrayView& scales = matrix(in, "scales");
  const int64_t groups = scales.shape[0];
  std::optional<int64_t> size = in.options.group_size;
  if (!size && groups > 0 && inputs > 0 && inputs % groups == 0) size = inputs / groups;
  check_float(in.op, "'scales'", scales.dtype);
  Spec spec = make_spec(in.op, format, {scales.shape[1], inputs}, scales.dtype, size, -1);
  set_scale_dtype(in.op, spec, scales.dtype);
  if (format.has_offset()) set_zero_points(in.op, spec);
  check_shape(in.op, concat("for groups of ", spec.group_size, ", 'scales'"), scales.shape,
              {spec.scale_shape()[1], spec.shape[0]});
  Parts parts(in.recorded_spec(spec), Array());
  parts.scales = transposed(scales);
  return parts;
}

// `zeros` is [groups, outputs], and the codes are unsigned so far.
void finish(const Import& in, const Array& zeros, Parts& parts) {
  const Format& format = *parts.spec.format;
  if (format.has_offset()) {
    parts.offsets = transposed(zeros.view());
    return;
  }
  const int middle = 1 << (format.bits - 1);
  const std::span all(zeros.data<uint8_t>(), zeros.size());
  if (!std::all_of(all.begin(), all.end(), [=](int zero) { return zero == middle; })) {
    fail(in.op, format.name, " needs every zero point to be ", middle, "; read it as affine",
         format.bits);
  }
  flip_signs(parts.codes, format.bits);
}

Parts import_version(const Import& in, int version) {
  const Format& format = in.format("affine4");
  const int bits = format.bits;
  require_gptq_bits(in.op, format);
  int64_t inputs = element_count({matrix(in, "qweight").shape[0], 32}) / bits;
  if (in.has("g_idx")) inputs = element_count(in.get("g_idx").shape);
  const int64_t outputs = matrix(in, "scales").shape[1];
  const ArrayView& words = in.get("qweight", kWord, {ceil_div(inputs * bits, 32), outputs});
  Parts parts = begin(in, format, inputs);

  const Shape shape{parts.scales.shape()[1], outputs};
  const ArrayView& stream = in.get("qzeros", kWord, stream_shape(shape, bits, kWord));
  const Array zeros(DType::kUInt8, shape);
  unpack_bits(version == 1 ? shifted_zeros(stream, bits, outputs, 1).view() : stream, bits, zeros);
  parts.codes = Array(DType::kUInt8, parts.spec.shape);
  unpack_bits(transposed(words).view(), bits, parts.codes);
  finish(in, zeros, parts);
  if (in.has("g_idx")) apply_group_indices(in, "g_idx", parts);
  return parts;
}

// An AWQ word holds its even outputs first. `nibbles` is whole words of them.
void reorder(const Array& nibbles, bool into_words) {
  constexpr std::array kOutputs{0, 2, 4, 6, 1, 3, 5, 7};
  for (int64_t i = 0, count = nibbles.size() / 8; i < count; ++i) {
    const auto from = load<std::array<uint8_t, 8>>(nibbles.data(), i);
    std::array<uint8_t, 8> to;
    for (int j = 0; j < 8; ++j)
      to[into_words ? j : kOutputs[j]] = from[into_words ? kOutputs[j] : j];
    store(nibbles.data(), i, to);
  }
}

Array awq_words(const Array& by_output) {
  const Array nibbles = transposed(by_output.view());
  reorder(nibbles, true);
  return pack_bits(nibbles, 4, kWord);
}

Array awq_nibbles(const ArrayView& words) {
  Array nibbles(DType::kUInt8, {words.shape[0], words.shape[1] * 8});
  unpack_bits(words, 4, nibbles);
  reorder(nibbles, false);
  return nibbles;
}

}  // namespace

Tensors export_gptq(const Export& out) { return export_version(out, 1); }
Tensors export_gptq_v2(const Export& out) { return export_version(out, 2); }
Parts import_gptq(const Import& in) { return import_version(in, 1); }
Parts import_gptq_v2(const Import& in) { return import_version(in, 2); }

Tensors export_awq(const Export& out) {
  out.require_format(out.format().bits == 4, "4-bit integers");
  const ZeroPointed plain = zero_pointed(out);
  out.require_own_order();
  if (out.spec().shape[0] % 8 != 0) {
    fail(out.op, "the layout needs a multiple of 8 rows, but the shape is ", out.spec().shape);
  }
  return {{"qweight", awq_words(plain.codes)},
          {"qzeros", awq_words(plain.zeros)},
          {"scales", transposed(out.by_row(out.parts.scales).view())}};
}

Parts import_awq(const Import& in) {
  const Format& format = in.format("affine4");
  in.require_format(format.bits == 4, format, "4-bit integers");
  const Shape shape = matrix(in, "qweight").shape;
  const int64_t groups = matrix(in, "scales").shape[0];
  check_shape(in.op, "'scales'", in.get("scales").shape, {groups, element_count({shape[1], 8})});
  Parts parts = begin(in, format, shape[0]);
  const Array zeros = awq_nibbles(in.get("qzeros", kWord, {groups, shape[1]}));
  parts.codes = transposed(awq_nibbles(in.get("qweight", kWord)).view());
  finish(in, zeros, parts);
  return parts;
}

}  // namespace packmul::detail
