// Every format is declared here, and nowhere else.
#include <cmath>
#include <vector>

#include "base/check.h"
#include "format/floats.h"
#include "packmul/format.h"

namespace packmul {
namespace {

using detail::concat;

// Quantiles of a normal distribution, scaled to [-1, 1], with an exact zero.
constexpr std::array<uint32_t, 16> kNf4Bits{
    0xbf800000, 0xbf3239b1, 0xbf066b30, 0xbeca32a0, 0xbe91a24d, 0xbe3d353f, 0xbdba7871, 0x00000000,
    0x3da2faff, 0x3e24cae3, 0x3e7c04dd, 0x3ead033a, 0x3ee1a4b8, 0x3f1007ab, 0x3f3913b3, 0x3f800000};

// In twelfths. This is not E2M1: the order and the smallest step differ.
constexpr std::array<float, 8> kFp4Magnitudes{0, 0.0625F, 8, 12, 4, 6, 2, 3};

constexpr std::array<float, 16> kIq4{-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};

float iq4_entry(int code) { return kIq4[code]; }

float nf4_entry(int code) { return detail::from_bits(kNf4Bits[code]); }

float fp4_entry(int code) {
  const float magnitude = kFp4Magnitudes[code % 8] / 12;
  return code > 8 ? -magnitude : magnitude;  // code 8 is +0, as in the table that files store
}

// Ascending: 127 negatives, 0, 127 positives and 1. Decade d of the positives holds the midpoints
// of 2^d equal steps from 0.1 to 1, times 10^(d - 6). The steps are counted from the nearer end
// with a fused multiply-add, because that is how the table in files was rounded.
float dynamic8_entry(int code) {
  if (code == 127) return 0;
  if (code == 255) return 1;
  const auto rank = static_cast<unsigned>(std::abs(code - 127));
  const auto steps = static_cast<int>(std::bit_floor(rank));
  const float width = (1 - 0.1F) / static_cast<float>(steps);
  const auto edge = [&](int i) {
    return i < (steps + 1) / 2 ? std::fma(width, static_cast<float>(i), 0.1F)
                               : std::fma(-width, static_cast<float>(steps - i), 1.0F);
  };
  constexpr std::array<float, 7> kDecades{1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1};
  const int step = static_cast<int>(rank) - steps;
  const float value = kDecades[std::bit_width(rank) - 1] * ((edge(step) + edge(step + 1)) / 2);
  return code < 127 ? -value : value;
}

struct Kind {
  Family family;
  int64_t default_group_size;
  Scales scales = {};
  std::optional<Scales> double_quant = std::nullopt;
};

template <class Entry>
Format declare(std::string name, Kind kind, Element element, int bits, Entry entry) {
  Format format{.name = std::move(name),
                .family = kind.family,
                .element = element,
                .bits = bits,
                .default_group_size = kind.default_group_size,
                .scales = kind.scales,
                .double_quant = kind.double_quant};
  for (int code = 0; code < 1 << bits; ++code) {
    const float value = format.table[code] = entry(code);
    if (std::isfinite(value)) format.largest = std::max(format.largest, value);
  }
  return format;
}

Format unsigned_integer(std::string name, Kind kind, int bits) {
  return declare(std::move(name), kind, Element::kUnsigned, bits,
                 [](int code) { return static_cast<float>(code); });
}

Format signed_integer(std::string name, Kind kind, int bits, float step) {
  return declare(std::move(name), kind, Element::kSigned, bits, [=](int code) {
    return step * static_cast<float>(code < 1 << (bits - 1) ? code : code - (1 << bits));
  });
}

// Only the 8-bit ones have special codes: E5M2 is the top byte of a float16, and E4M3 has a NaN.
Format minifloat(std::string name, Kind kind, int exponent_bits, int fraction_bits) {
  const int bits = 1 + exponent_bits + fraction_bits;
  Format format = declare(std::move(name), kind, Element::kMinifloat, bits, [=](int code) {
    if (bits < 8) return detail::Minifloat{exponent_bits, fraction_bits}.decode(code);
    return exponent_bits == 5 ? detail::from_f16(static_cast<uint16_t>(code << 8))
                              : detail::from_e4m3(static_cast<uint8_t>(code));
  });
  format.exponent_bits = exponent_bits;
  return format;
}

// The K-quants and iq4_xs code their scales under a float16 for each 256 values.
std::vector<Format> declare_ggml() {
  using enum ScaleType;
  constexpr Kind kScaled{Family::kGgml, 32, {.type = kFloat16}};
  constexpr Kind kShifted{Family::kGgml, 32, {.type = kFloat16, .offset = Offset::kFloat}};
  const auto symmetric = [](int64_t group, int bits) {
    return Kind{Family::kGgmlFitted, group, {kSigned, bits, 256 / group, kFloat16}};
  };
  const auto with_minimums = [](int64_t group, int bits) {
    return Kind{
        Family::kGgmlFitted, group, {kUnsigned, bits, 256 / group, kFloat16, Offset::kCoded, bits}};
  };
  return {
      signed_integer("q4_0", kScaled, 4, 1),
      unsigned_integer("q4_1", kShifted, 4),
      signed_integer("q5_0", kScaled, 5, 1),
      unsigned_integer("q5_1", kShifted, 5),
      signed_integer("q8_0", kScaled, 8, 1),
      unsigned_integer("q2_k", with_minimums(16, 4), 2),
      signed_integer("q3_k", symmetric(16, 6), 3, 1),
      unsigned_integer("q4_k", with_minimums(32, 6), 4),
      unsigned_integer("q5_k", with_minimums(32, 6), 5),
      signed_integer("q6_k", symmetric(16, 8), 6, 1),
      declare("iq4_nl", {Family::kGgmlFitted, 32, kScaled.scales}, Element::kListed, 4, iq4_entry),
      declare("iq4_xs", symmetric(32, 6), Element::kListed, 4, iq4_entry),
  };
}

std::vector<Format> declare_all() {
  using enum ScaleType;
  constexpr Kind kAffine{Family::kAffine, 64, {.type = kLikeTensor, .offset = Offset::kFloat}};
  constexpr Kind kNibbles{Family::kCodebook, 64, {}, Scales{.type = kDynamic8, .super_group = 256}};
  constexpr Kind kBytes{
      Family::kCodebook, 4096, {}, Scales{.type = kDynamic8, .super_group = 4096}};
  constexpr Kind kMx{Family::kMx, 32, {.type = kE8M0}};
  constexpr Kind kNv{Family::kNvfp4, 16, {.type = kE4M3, .super_group = kWholeTensor}};
  constexpr Kind kFp8{Family::kFp8, kWholeRow};
  std::vector<Format> all;
  for (int bits = 1; bits <= 8; ++bits) {
    all.push_back(unsigned_integer(concat("affine", bits), kAffine, bits));
  }
  for (int bits = 2; bits <= 8; ++bits) {
    all.push_back(signed_integer(concat("int", bits), {Family::kInteger, 64}, bits, 1));
  }
  all.insert(all.end(), {
                            declare("nf4", kNibbles, Element::kListed, 4, nf4_entry),
                            declare("fp4", kNibbles, Element::kListed, 4, fp4_entry),
                            declare("dynamic8", kBytes, Element::kListed, 8, dynamic8_entry),
                            minifloat("mxfp4", kMx, 2, 1),
                            minifloat("mxfp6_e2m3", kMx, 2, 3),
                            minifloat("mxfp6_e3m2", kMx, 3, 2),
                            minifloat("mxfp8_e4m3", kMx, 4, 3),
                            minifloat("mxfp8_e5m2", kMx, 5, 2),
                            signed_integer("mxint4", kMx, 4, 1.0F / 4),
                            signed_integer("mxint8", kMx, 8, 1.0F / 64),
                            minifloat("nvfp4", kNv, 2, 1),
                            minifloat("fp8_e4m3", kFp8, 4, 3),
                            minifloat("fp8_e5m2", kFp8, 5, 2),
                        });
  for (Format& format : declare_ggml()) all.push_back(std::move(format));
  return all;
}

}  // namespace

std::span<const Format> formats() {
  static const std::vector<Format> all = declare_all();
  return all;
}

const Format& find_format(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Format& format : formats()) names.emplace_back(format.name);
  return formats()[detail::choose("format", "format", name, names)];
}

}  // namespace packmul
