#include "cpu/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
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
  for (int reach = 1; reach <= 127; ++reach) {
    double error = 0;
    if (*std::min_element(format.table.begin(), format.table.end()) / format.largest *
            static_cast<float>(reach) <
        -128)
      break;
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
  Decoding decoding{.decoder = small ? Decoder::kSmallTable : Decoder::kTable,
                    .tables = {.entries = format.table.data()},
                    .elements = {},
                    .levels = {format.largest / static_cast<float>(reach), small ? reach : 128}};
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

Decoding make_decoding(const Format& format) {
  if (format.element == Element::kUnsigned || format.element == Element::kSigned) {
    const int zero = format.element == Element::kSigned ? 1 << (format.bits - 1) : 0;
    return {static_cast<Decoder>(format.bits - 1),
            {.zero = zero},
            {format.table[1], 0},
            {format.table[1], zero}};
  }
  if (format.bits == 4) return table_decoding(format);
  constexpr std::array kByExponentBits{Decoder::kE2M3, Decoder::kE3M2, Decoder::kE4M3,
                                       Decoder::kE5M2};
  const bool listed = format.element == Element::kListed;
  return {listed ? Decoder::kLargeTable : kByExponentBits.at(format.exponent_bits - 2), {}, {}, {}};
}

std::string_view obstacle_to_fast(const KernelPlan& plan, const Spec& spec) {
  if (plan.direction == Direction::kAcrossGroups) {
    return "fast needs groups along the summed axis";
  }
  if (plan.fast->expand == nullptr) return "this format's table does not fit 8-bit levels";
  if (plan.ragged && (plan.span < kBlock || spec.format->has_offset())) {
    return "fast needs groups that start on multiples of 16 inputs";
  }
  return {};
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
  KernelPlan plan{.kernels = &kernels,
                  .exact = &kernels.exact[static_cast<size_t>(decoding.decoder)],
                  .fast = &kernels.fast[static_cast<size_t>(decoding.decoder)],
                  .decoding = &decoding,
                  .direction = direction,
                  .precision = precision,
                  .span = ragged ? static_cast<int>(std::bit_floor(within_group)) : alignment,
                  .ragged = ragged,
                  .vector_scales = !ragged && has_vector_scales(geometry),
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
