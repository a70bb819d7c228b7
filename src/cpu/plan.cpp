#include "cpu/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/check.h"
#include "cpu/scratch.h"

namespace packmul::detail::cpu {
namespace {

// The number of levels from zero to the largest entry that rounds a 16-entry table best.
// The least of equals wins, so a table that fits exactly gets small levels.
int best_reach(const Format& format) {
  int best = 0;
  double least = kInfinity;
  const float lowest = *std::min_element(format.table.begin(), format.table.end()) / format.largest;
  for (int reach = 1; reach <= kPairedTop - kPairedZero; ++reach) {
    if (lowest * static_cast<float>(reach) < -kPairedZero) break;
    double error = 0;
    for (int code = 0; code < 16; ++code) {
      const double level = double{format.table[code]} / format.largest * reach;
      error += std::pow((level - std::rint(level)) / reach, 2);
    }
    if (error < least - 1e-12) {
      least = error;
      best = reach;
    }
  }
  return best;
}

Decoding table_decoding(const Format& format) {
  const int reach = best_reach(format);
  const bool small = 2 * reach <= kSmallTableTop;
  Decoding decoding{
      .decoder = small ? Decoder::kSmallTable : Decoder::kTable,
      .tables = {.entries = format.table.data()},
      .elements = {},
      .levels = {format.largest / static_cast<float>(reach), small ? reach : kPairedZero}};
  for (int code = 0; code < 16; ++code) {
    const float entry = format.table[code];
    for (int byte = 0; byte < 4; ++byte) {
      decoding.tables.entry_bytes[byte][code] = static_cast<uint8_t>(bits_of(entry) >> 8 * byte);
    }
    decoding.tables.levels[code] =
        static_cast<uint8_t>(std::lrint(entry / decoding.levels.unit) + decoding.levels.zero);
  }
  return decoding;
}

// E2M3's levels are its eighths. The others' are for the eight binades that `round_minifloats`
// keeps, of which the lowest stands for everything below it too.
Decoding minifloat_decoding(const Format& format) {
  constexpr std::array kByExponentBits{Decoder::kE2M3, Decoder::kE3M2, Decoder::kE4M3,
                                       Decoder::kE5M2};
  Decoding decoding{kByExponentBits.at(format.exponent_bits - 2), {}, {}, {}};
  const bool fixed = decoding.decoder == Decoder::kE2M3;
  if (fixed) decoding.levels = {1.0F / 8, kE2M3Zero};
  const Minifloat kept{fixed ? 2 : 3, format.bits - 1 - format.exponent_bits};
  for (uint32_t code = 0; code < kept.sign_bit(); ++code) {
    const float level = kept.decode(code) * (fixed ? 8.0F : 4.0F);
    decoding.tables.levels[code] =
        static_cast<uint8_t>(level < 1 ? std::lround(level) : std::lrint(level));
  }
  return decoding;
}

Decoding make_decoding(const Format& format) {
  if (format.element == Element::kUnsigned || format.element == Element::kSigned) {
    const int zero = format.element == Element::kSigned ? 1 << (format.bits - 1) : 0;
    return {static_cast<Decoder>(format.bits - 1),
            {.zero = zero},
            {format.table[1], 0},
            {format.table[1], zero}};
  }
  if (format.bits == 4) return table_decoding(format);
  if (format.element == Element::kListed) return {Decoder::kLargeTable, {}, {}, {}};
  return minifloat_decoding(format);
}

std::string_view obstacle_to_fast(const KernelPlan& plan, const Spec& spec) {
  if (plan.direction == Direction::kAcrossGroups) return {};
  if (!plan.fast->exists()) return "this format's table does not fit 8-bit levels";
  if (plan.ragged && (plan.span < kBlock || spec.format->has_offset() || plan.rounds_weights())) {
    return "fast needs groups that start on multiples of 16 inputs";
  }
  return {};
}

Form form_of(const KernelPlan& plan, const Geometry& geometry) {
  if (plan.precision == Precision::kExact) return {};
  if (plan.direction == Direction::kAlongGroups) return {plan.span, plan.fast->paired};
  const int64_t depth = geometry.rows / geometry.sections_per_matrix();
  return {static_cast<int>(std::gcd(round_up(depth, kBlock), 64)), true};
}

// Lanes count nested groups in 32 bits, and meet at most one new super-group in a chunk.
bool has_vector_scales(const Geometry& geometry) {
  constexpr int kFewest = std::countr_zero(unsigned{kFastChunk / 16});
  const bool nests_well = geometry.inner == 1 && geometry.super_shift >= kFewest &&
                          geometry.super_shift < 26 && geometry.groups_per_row < 1 << 26;
  return geometry.rows_start_groups && (!geometry.spec.is_nested() || nests_well);
}

}  // namespace

const Decoding& decoding_of(const Format& format) {
  static const auto all = [] {
    std::vector<Decoding> decodings;
    for (const Format& each : formats()) decodings.push_back(make_decoding(each));
    return decodings;
  }();
  return all[&format - formats().data()];
}

KernelPlan choose_plan(const Kernels& kernels, const Geometry& geometry, Direction direction,
                       Precision precision) {
  const Spec& spec = geometry.spec;
  const Decoding& decoding = decoding_of(*spec.format);
  const int alignment = geometry.group_alignment();
  const bool ragged = alignment < 16;
  const auto within_group = static_cast<unsigned>(std::min<int64_t>(spec.group_size, kBlock));
  // Weights that are rounded as floats have paired levels, like a table's.
  const Decoder multiplier =
      direction == Direction::kAlongGroups ? decoding.decoder : Decoder::kTable;
  KernelPlan plan{.kernels = &kernels,
                  .exact = &kernels.exact[static_cast<size_t>(decoding.decoder)],
                  .fast = &kernels.fast[static_cast<size_t>(multiplier)],
                  .decoding = &decoding,
                  .direction = direction,
                  .precision = precision,
                  .span = ragged ? static_cast<int>(std::bit_floor(within_group)) : alignment,
                  .ragged = ragged,
                  .vector_scales = !ragged && has_vector_scales(geometry),
                  .form = {},
                  .note = {}};
  if (precision == Precision::kFast) plan.note = obstacle_to_fast(plan, spec);
  if (!plan.note.empty()) {
    plan.precision = Precision::kExact;
  } else if (ragged) {
    plan.note = "groups that don't start on multiples of 16 inputs take an extra pass";
  } else if (!plan.vector_scales) {
    plan.note = geometry.rows_start_groups
                    ? "these nested scales are decoded one at a time"
                    : "groups that straddle rows have their scales decoded one at a time";
  }
  plan.form = form_of(plan, geometry);
  return plan;
}

Plan describe(const KernelPlan& plan, int64_t rows) {
  const std::string_view way = plan.direction == Direction::kAcrossGroups ? "transposed_tile"
                               : plan.multiplies_packed(rows)             ? "packed"
                                                                          : "tile";
  return {.isa = std::string(plan.kernels->isa),
          .kernel = concat(plan.precision == Precision::kFast ? "int8_" : "float_", way),
          .precision = plan.precision,
          .note = std::string(plan.note)};
}

}  // namespace packmul::detail::cpu
