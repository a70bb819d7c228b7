#include "encode/groups.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "encode/brevitas.h"
#include "encode/search.h"

namespace packmul::detail {
namespace {

// One group, with room for its results.
struct Work {
  int64_t index;
  Slice slice;
  Group group;
  uint8_t* codes;
  float* floats;
};

template <class Visit>
void for_each_group(const Spec& spec, const ArrayView& w, GroupRange groups, const Visit& visit) {
  const Grouping grouping(spec);
  const int64_t longest = std::min(grouping.size, grouping.length);
  parallel_ranges(groups.end - groups.begin, longest, [&](int64_t begin, int64_t end) {
    std::vector<float> values(longest);
    std::vector<float> floats(longest);
    std::vector<uint8_t> codes(longest);
    Slice slice;
    int64_t left_in_line = 0;
    for (int64_t index = groups.begin + begin; index < groups.begin + end; ++index) {
      // Finding a group takes divisions, which stepping along a contiguous line avoids.
      if (left_in_line > 0) {
        slice = {slice.first + slice.count, std::min(longest, left_in_line)};
        left_in_line -= slice.count;
      } else {
        slice = grouping.elements(index);
        if (slice.stride == 1) {
          left_in_line = grouping.length - slice.first % grouping.length - slice.count;
        }
      }
      read_floats(w.data, w.dtype, slice, values.data());
      Group group = measure(std::span(values).first(slice.count));
      group.first = slice.first;
      visit(Work{index, slice, group, codes.data(), floats.data()});
    }
  });
}

template <class Visit>
void for_each_group(const Spec& spec, const ArrayView& w, const Visit& visit) {
  for_each_group(spec, w, {0, Grouping(spec).count()}, visit);
}

[[noreturn]] void refuse_non_finite(const Spec& spec, const Work& work) {
  const std::span<const float> values = work.group.values;
  const auto bad =
      std::find_if(values.begin(), values.end(), [](float v) { return !std::isfinite(v); });
  const int64_t element = work.slice.first + (bad - values.begin()) * work.slice.stride;
  fail("quantize", spec.format->name, " can't hold the ", std::isnan(*bad) ? "NaN" : "Inf",
       " at index ", unravel(element, spec.shape));
}

// The scale and offset as they will be read back.
Scaling narrow(std::string_view op, const Spec& spec, const Work& work, Scaling scaling) {
  const Scaling stored{round_to(spec.scale_dtype, scaling.scale),
                       round_to(spec.scale_dtype, scaling.offset)};
  if (std::isinf(stored.scale) || std::isinf(stored.offset)) {
    fail(op, "the scale or offset of the group at index ", unravel(work.slice.first, spec.shape),
         ", whose values run from ", work.group.low, " to ", work.group.high, ", overflows ",
         spec.scale_type() == ScaleType::kE8M0 ? "E8M0" : name_of(spec.scale_dtype));
  }
  return stored;
}

void store_scale(ScaleType type, void* scales, int64_t index, float scale) {
  switch (type) {
    case ScaleType::kFloat16: store(scales, index, to_f16(scale)); break;
    case ScaleType::kBFloat16: store(scales, index, to_bf16(scale)); break;
    case ScaleType::kE8M0: store(scales, index, to_e8m0(scale)); break;
    case ScaleType::kE4M3: store(scales, index, to_e4m3(scale)); break;
    default: store(scales, index, scale);
  }
}

}  // namespace

Group measure(std::span<const float> values) {
  // Compilers won't reorder a float reduction by themselves.
  using Four = float __attribute__((vector_size(16)));
  const auto fold = [](auto value, auto& low, auto& high, auto& poison) {
    low = value < low ? value : low;
    high = value > high ? value : high;
    poison += value * 0;
  };
  Four lows = Four{} + kInfinity;
  Four highs = -lows;
  Four poisons{};
  // Two sets, so that a long group is not one chain of dependent steps.
  Four other_lows = lows;
  Four other_highs = highs;
  Four other_poisons{};
  const auto vectors = std::ssize(values) / 8 * 2;
  for (int64_t i = 0; i < vectors; i += 2) {
    fold(load<Four>(values.data(), i), lows, highs, poisons);
    fold(load<Four>(values.data(), i + 1), other_lows, other_highs, other_poisons);
  }
  lows = other_lows < lows ? other_lows : lows;
  highs = other_highs > highs ? other_highs : highs;
  poisons += other_poisons;

  const auto least = [](Four v) { return std::min(std::min(v[0], v[1]), std::min(v[2], v[3])); };
  float low = least(lows);
  float high = -least(-highs);
  float poison = (poisons[0] + poisons[1]) + (poisons[2] + poisons[3]);
  for (const float value : values.subspan(vectors * 4)) fold(value, low, high, poison);
  // Zeros compare equal, so which of them won would depend on the order.
  if (low == 0 &&
      std::any_of(values.begin(), values.end(), [](float v) { return std::signbit(v); }))
    low = -0.0F;
  return {values, low, high, std::max(std::abs(low), std::abs(high)) + poison};
}

Encoding informed_by(const ArrayView& w, Encoding encoding) {
  if (encoding.encoder == encode_search) encoding.importance = guess_importance(encoding.spec, w);
  return encoding;
}

Parts encode(const Encoding& given, const ArrayView& w) {
  const Encoding encoding = informed_by(w, given);
  const Spec& spec = encoding.spec;
  const ScaleType type = spec.scale_type();
  Parts parts(spec);
  parts.constants = encoding.constants;
  for_each_group(spec, w, [&](const Work& work) {
    const Slice& slice = work.slice;
    uint8_t* destination = parts.codes.data<uint8_t>() + slice.first;
    uint8_t* codes = slice.stride == 1 ? destination : work.codes;
    Scaling scaling{kNaN};
    if (is_finite(work.group)) {
      scaling = narrow("quantize", spec, work, encoding.encoder(encoding, work.group, codes));
    } else if (encoding.allows_nan) {
      std::fill_n(codes, slice.count, 0);
    } else {
      refuse_non_finite(spec, work);
    }
    if (codes != destination) {
      for (int64_t i = 0; i < slice.count; ++i) destination[i * slice.stride] = codes[i];
    }
    store_scale(type, parts.scales.data(), work.index, scaling.scale);
    if (spec.format->has_offset())
      store_scale(type, parts.offsets.data(), work.index, scaling.offset);
  });
  return parts;
}

Parts encode_by_default(const Encoding& encoding, const ArrayView& w, bool double_quant) {
  Encoding usual = encoding;
  usual.encoder = encoding.default_encoder;
  Parts parts = encode(usual, w);
  if (double_quant) nest_scales(usual, parts);
  return parts;
}

void improve(const Encoding& encoding, const ArrayView& w, GroupRange groups, Parts& parts) {
  const Spec& spec = parts.spec;
  const ScaleType type = spec.scale_type();
  const bool has_offset = spec.format->has_offset();
  const Codebook& nested_book = codebook_of(find_format("dynamic8"));
  ScaleDecoder read = scale_decoder(parts);
  read.constants.tensor_scale = 1;  // a `Scaling` leaves it out
  for_each_group(spec, w, groups, [&](const Work& work) {
    if (!is_finite(work.group)) return;
    const Slice& slice = work.slice;
    std::optional<NestedScales> nested;
    if (type == ScaleType::kNested) {
      nested = {&nested_book, &parts.nested_table,
                parts.nested_scales.data<float>()[work.index / spec.nested_group_size],
                parts.constants.nested_offset};
    }

    uint8_t* codes = parts.codes.data<uint8_t>() + slice.first;
    for (int64_t i = 0; i < slice.count; ++i) work.codes[i] = codes[i * slice.stride];
    const Scaling stored{read(parts.scales.data(), work.index, work.index),
                         has_offset ? read(parts.offsets.data(), work.index, work.index) : 0};
    const Scaling found = search(encoding, work.group, stored, work.codes, nested);
    for (int64_t i = 0; i < slice.count; ++i) codes[i * slice.stride] = work.codes[i];
    if (!nested) {
      store_scale(type, parts.scales.data(), work.index, found.scale);
    } else if (found.scale != stored.scale) {
      store(parts.scales.data(), work.index, nested->code(found.scale));
    }
    if (has_offset) store_scale(type, parts.offsets.data(), work.index, found.offset);
  });
}

void simulate(const Encoding& given, const ArrayView& x, void* out) {
  const Encoding encoding = informed_by(x, given);
  const Format& format = encoding.format();
  Encoder* encoder = encoding.encoder == encode_brevitas ? simulate_brevitas : encoding.encoder;
  for_each_group(encoding.spec, x, [&](const Work& work) {
    if (is_finite(work.group)) {
      const Scaling stored =
          narrow("fake_quantize", encoding.spec, work, encoder(encoding, work.group, work.codes));
      const float scale = stored.scale * encoding.constants.tensor_scale;
      for (int64_t i = 0; i < work.slice.count; ++i) {
        work.floats[i] =
            decode(format.table[work.codes[i]], scale, stored.offset, format.has_offset());
      }
      saturate(x.dtype, work.floats, work.slice.count);
    } else {
      std::fill_n(work.floats, work.slice.count, kNaN);
    }
    write_floats(out, x.dtype, work.slice, work.floats);
  });
}

void simulate_backward(const Encoding& encoding, const ArrayView& x, const void* grad, Role role,
                       void* out) {
  if (encoding.encoder != encode_brevitas) {
    copy_bytes(out, grad, element_count(x.shape) * size_of(x.dtype));
    return;
  }
  for_each_group(encoding.spec, x, [&](const Work& work) {
    if (is_finite(work.group)) {
      read_floats(grad, x.dtype, work.slice, work.floats);
      brevitas_backward(encoding, work.group, role, work.codes, work.floats);
    } else {
      std::fill_n(work.floats, work.slice.count, kNaN);
    }
    write_floats(out, x.dtype, work.slice, work.floats);
  });
}

}  // namespace packmul::detail
