// Stored scales and offsets into `SpanScales`, a panel's sixteen rows at a time.
#pragma once

#include "cpu/kernel/convert.h"

namespace packmul::detail::cpu {

/// One of a panel's arrays, as `Placement` lays it out.
template <class Isa>
struct PanelNumbers {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;

  const std::byte* first;
  int width;

  template <ScaleType Type>
  PACKMUL_INLINE F32 floats(int64_t index, int part) const {
    // Far enough to be in the next chunk or the next panel.
    constexpr int kAhead = 32 * kLanes * scale_bytes(Type);
    const std::byte* at = first + index * width * scale_bytes(Type);
    if (part == 0) __builtin_prefetch(at + kAhead);
    return load_floats<Isa, Type>(at, part);
  }

  PACKMUL_INLINE F32 floats(ScaleType type, int64_t index, int part) const {
    if (type == ScaleType::kFloat16) return floats<ScaleType::kFloat16>(index, part);
    if (type == ScaleType::kBFloat16) return floats<ScaleType::kBFloat16>(index, part);
    return floats<ScaleType::kFloat32>(index, part);
  }

  PACKMUL_INLINE I32 codes(int bits, int64_t index, int part) const {
    using U32 = typename Isa::U32;
    const std::byte* at = first + (bits == 8 ? index : index * bits / 32 * 4) * width;
    if (part == 0) __builtin_prefetch(at + 32 * kLanes);
    if (bits == 8) return I32(Isa::load_u8(at + part * Isa::kWidth));
    const auto shift = static_cast<int>(index * bits % 32);
    U32 field = load_vector<U32>(at, part) >> shift;
    if (shift + bits > 32) field |= load_vector<U32>(at + 4 * width, part) << (32 - shift);
    return I32(field & ((1U << bits) - 1));
  }

  PACKMUL_INLINE F32 integers(int bits, bool is_signed, int64_t index, int part) const {
    const int sign = is_signed ? 1 << (bits - 1) : 0;
    return __builtin_convertvector((codes(bits, index, part) ^ sign) - sign, F32);
  }
};

// Each of the next four gives the scales of a group, for one part of the panel.

template <class Isa, ScaleType Type>
struct FloatScales {
  PACKMUL_INLINE explicit FloatScales(const ScaleSource& source)
      : scales{source.scales, source.width} {}

  PACKMUL_INLINE typename Isa::F32 operator()(int64_t group, int part) const {
    return scales.template floats<Type>(group, part);
  }

  PanelNumbers<Isa> scales;
};

/// NVFP4's, where each row has a tensor scale of its own.
template <class Isa>
struct RowScaledScales {
  PACKMUL_INLINE explicit RowScaledScales(const ScaleSource& source)
      : scales(source), rows{source.super_scales, source.width} {}

  PACKMUL_INLINE typename Isa::F32 operator()(int64_t group, int part) const {
    return scales(group, part) * load_vector<typename Isa::F32>(rows.first, part);
  }

  FloatScales<Isa, ScaleType::kE4M3> scales;
  PanelNumbers<Isa> rows;
};

template <class Isa>
struct IntegerScales {
  PACKMUL_INLINE explicit IntegerScales(const ScaleSource& source)
      : scales{source.scales, source.width},
        supers{source.super_scales, source.width},
        coding(*source.coding) {}

  PACKMUL_INLINE typename Isa::F32 operator()(int64_t group, int part) const {
    return scales.integers(coding.bits, coding.type == ScaleType::kSigned, group, part) *
           supers.floats(coding.super_type, group >> coding.super_shift, part);
  }

  PanelNumbers<Isa> scales;
  PanelNumbers<Isa> supers;
  ScaleCoding coding;
};

/// Super-groups run on from row to row, so each lane meets its next one at another group. Within a
/// chunk that happens at most once.
template <class Isa>
struct NestedScales {
  using F32 = typename Isa::F32;
  using I32 = typename Isa::I32;

  PACKMUL_INLINE explicit NestedScales(const ScaleSource& source)
      : scales{source.scales, source.width},
        table(source.coding->table),
        added(source.coding->added) {
    const int shift = source.coding->super_shift;
    const int64_t start = source.groups_before + source.first_group;
    const auto* supers = reinterpret_cast<const float*>(source.super_scales) + (start >> shift);
    const auto within = static_cast<int32_t>(start - (start >> shift << shift));
    const int64_t count = ((within + (source.width - 1) * source.groups) >> shift) + 1;
    constexpr int32_t kLaneNumbers[kLanes]{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
      const auto lanes = load_vector<I32>(kLaneNumbers, part);
      const I32 groups = (lanes & (lanes < source.width)) * static_cast<int32_t>(source.groups);
      const I32 super = (groups + within) >> shift;
      before[part] = among(supers, count, super);
      after[part] = among(supers + 1, count, super);  // past the last, this is still in the tensor
      change[part] =
          ((super + 1) << shift) - (groups + within) + static_cast<int32_t>(source.first_group);
    }
  }

  PACKMUL_INLINE F32 operator()(int64_t group, int part) const {
    const F32 super = change[part] > static_cast<int32_t>(group) ? before[part] : after[part];
    return entries(group, part) * super + added;
  }

  PACKMUL_INLINE static F32 among(const float* table, int64_t count, I32 indices) {
    if constexpr (requires { Isa::pick_among(table, count, indices); }) {
      if (count <= Isa::kWidth) return Isa::pick_among(table, count, indices);
    }
    return Isa::gather(table, indices);
  }

  PACKMUL_INLINE F32 entries(int64_t group, int part) const {
    if constexpr (Picks<Isa>) return Isa::pick(table, scales.codes(8, group, part));
    const std::byte* codes = scales.first + group * scales.width;
    if (part == 0) __builtin_prefetch(codes + 32 * kLanes);
    return entries_at<Isa, 1>(table, codes + part * Isa::kWidth);
  }

  PanelNumbers<Isa> scales;
  const float* table;
  float added;
  F32 before[Isa::kParts];
  F32 after[Isa::kParts];
  I32 change[Isa::kParts];  ///< The first group that takes `after`.
};

template <class Isa, class Scales, Offset Kind, ScaleType OffsetType = ScaleType::kFloat32>
void expand_scales_with(const ScaleSource& source, int64_t spans, SpanScales* out) {
  using F32 = typename Isa::F32;
  // Copies, which the stores below can't alias.
  const ScaleCoding coding = *source.coding;
  const Scales scales(source);
  const PanelNumbers<Isa> offsets{source.offsets, source.width};
  const PanelNumbers<Isa> super_offsets{source.super_offsets, source.width};
  const int64_t last = source.groups - 1;
  const F32 shift = splat<Isa>(coding.shift);

  for (int64_t group = source.first_group, count = source.spans_in_first; spans > 0; ++group) {
    F32 scale[Isa::kParts];
    F32 offset[Isa::kParts];
    PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
      const F32 stored = scales(group, part);
      scale[part] = stored * coding.unit;
      if constexpr (Kind == Offset::kNone) {
        offset[part] = scale[part] * shift;
        continue;
      } else if constexpr (Kind == Offset::kFloat) {
        offset[part] = offsets.template floats<OffsetType>(group, part);
      } else {
        offset[part] =
            -offsets.integers(coding.offset_bits, false, group, part) *
            (Kind == Offset::kZeroPoint
                 ? stored
                 : super_offsets.floats(coding.super_type, group >> coding.super_shift, part));
      }
      offset[part] = Isa::fma(scale[part], shift, offset[part]);
    }
    count = group == last ? spans : std::min(count, spans);
    for (spans -= count; count > 0; --count, ++out) {
      PACKMUL_UNROLLED for (int part = 0; part < Isa::kParts; ++part) {
        store_vector(&out->scale, part, scale[part]);
        store_vector(&out->offset, part, offset[part]);
      }
    }
    count = coding.spans_per_group;
  }
}

/// Number `Index` of those that start a word of a whole panel, as a float.
template <class Isa, int Bits, bool Signed, int Index>
PACKMUL_INLINE typename Isa::F32 coded_number(const std::byte* numbers, int part) {
  using U32 = typename Isa::U32;
  using I32 = typename Isa::I32;
  constexpr int kShift = Index * Bits % 32;
  constexpr int kAbove = 32 - Bits;
  const std::byte* line = numbers + Index * Bits / 32 * kLineBytes;
  U32 top;  // with the number in its highest bits
  if constexpr (Bits == 8) {
    top = U32(Isa::load_u8(numbers + Index * kLanes + part * Isa::kWidth)) << kAbove;
  } else if constexpr (kShift <= kAbove) {
    top = load_vector<U32>(line, part) << (kAbove - kShift);
  } else {
    top = load_vector<U32>(line, part) >> (kShift - kAbove) |
          load_vector<U32>(line + kLineBytes, part) << (32 + kAbove - kShift);
  }
  return __builtin_convertvector(Signed ? I32(top) >> kAbove : I32(top >> kAbove),
                                 typename Isa::F32);
}

/// The K-quants have so many scales that, at one row, decoding them rivals the product. Sixteen
/// groups are whole words, so these go sixteen at a time with every shift a constant. The rest go
/// the general way, to the same bits.
template <class Isa, int Bits, bool Signed>
void expand_coded_scales(const ScaleSource& source, int64_t spans, SpanScales* out) {
  using F32 = typename Isa::F32;
  constexpr int kRun = 16;
  constexpr int kShared = 8;  // groups that are sure to have one super scale
  const ScaleCoding coding = *source.coding;
  const PanelNumbers<Isa> supers{source.super_scales, kLanes};
  const PanelNumbers<Isa> super_offsets{source.super_offsets, kLanes};
  const F32 shift = splat<Isa>(coding.shift);
  int64_t group = source.first_group;
  const bool fits = source.width == kLanes && group % kRun == 0;
  for (; fits && spans >= kRun && group + kRun <= source.groups; group += kRun, spans -= kRun) {
    const int64_t at = group * Bits / 8 * kLanes;
    PACKMUL_UNROLLED for (int line = 0; line < kRun * Bits / 32; ++line) {
      __builtin_prefetch(source.scales + at + (line + 16) * kLineBytes);
      if (!Signed) __builtin_prefetch(source.offsets + at + (line + 16) * kLineBytes);
    }
    for (int part = 0; part < Isa::kParts; ++part) {
      F32 step{};
      F32 offset_step{};
      unroll<kRun>([&](auto index) PACKMUL_INLINE_LAMBDA {
        if constexpr (index % kShared == 0) {
          const int64_t super = (group + index) >> coding.super_shift;
          step = supers.floats(coding.super_type, super, part);
          if (!Signed) offset_step = -super_offsets.floats(coding.super_type, super, part);
        }
        const F32 scale = coded_number<Isa, Bits, Signed, index>(source.scales + at, part) * step;
        F32 offset = scale * shift;
        if constexpr (!Signed) {
          const F32 code = coded_number<Isa, Bits, false, index>(source.offsets + at, part);
          offset = Isa::fma(scale, shift, code * offset_step);
        }
        store_vector(&out[index].scale, part, scale);
        store_vector(&out[index].offset, part, offset);
      });
    }
    out += kRun;
  }
  if (spans == 0) return;
  ScaleSource rest = source;
  rest.first_group = std::min(group, source.groups - 1);
  expand_scales_with<Isa, IntegerScales<Isa>, Signed ? Offset::kNone : Offset::kCoded>(rest, spans,
                                                                                       out);
}

template <class Isa>
ExpandScales* integer_scale_expander(const ScaleCoding& coding, Offset offset) {
  const bool is_signed = coding.type == ScaleType::kSigned;
  if (coding.spans_per_group == 1 && coding.super_shift >= 3 && coding.unit == 1) {
    if (is_signed && offset == Offset::kNone) {
      if (coding.bits == 6) return expand_coded_scales<Isa, 6, true>;
      if (coding.bits == 8) return expand_coded_scales<Isa, 8, true>;
    } else if (!is_signed && offset == Offset::kCoded && coding.offset_bits == coding.bits) {
      if (coding.bits == 4) return expand_coded_scales<Isa, 4, false>;
      if (coding.bits == 6) return expand_coded_scales<Isa, 6, false>;
    }
  }
  return offset == Offset::kCoded ? expand_scales_with<Isa, IntegerScales<Isa>, Offset::kCoded>
                                  : expand_scales_with<Isa, IntegerScales<Isa>, Offset::kNone>;
}

template <class Isa, ScaleType Type>
ExpandScales* float_scale_expander(Offset offset) {
  using Scales = FloatScales<Isa, Type>;
  if (offset == Offset::kNone) return expand_scales_with<Isa, Scales, Offset::kNone>;
  return offset == Offset::kFloat ? expand_scales_with<Isa, Scales, Offset::kFloat, Type>
                                  : expand_scales_with<Isa, Scales, Offset::kZeroPoint>;
}

/// For each pair that `validate` lets through.
template <class Isa>
ExpandScales* scale_expander(const ScaleCoding& coding, Offset offset) {
  using enum ScaleType;
  switch (coding.type) {
    case kFloat16: return float_scale_expander<Isa, kFloat16>(offset);
    case kBFloat16: return float_scale_expander<Isa, kBFloat16>(offset);
    case kE8M0: return expand_scales_with<Isa, FloatScales<Isa, kE8M0>, Offset::kNone>;
    case kE4M3:
      if (coding.super_shift > 0)
        return expand_scales_with<Isa, RowScaledScales<Isa>, Offset::kNone>;
      return expand_scales_with<Isa, FloatScales<Isa, kE4M3>, Offset::kNone>;
    case kDynamic8: return expand_scales_with<Isa, NestedScales<Isa>, Offset::kNone>;
    case kUnsigned:
    case kSigned: return integer_scale_expander<Isa>(coding, offset);
    default: return float_scale_expander<Isa, kFloat32>(offset);
  }
}

}  // namespace packmul::detail::cpu
