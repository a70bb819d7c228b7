#include "gpu/decoding.h"

#include <bit>

namespace packmul::detail::gpu {
namespace {

Divisor divisor(int64_t by) {
  const auto bits = static_cast<uint64_t>(by);
  return {by, std::has_single_bit(bits) ? std::countr_zero(bits) : -1};
}

// Any column is in a row's only group, so a shift serves whatever its length.
Divisor group_divisor(const Geometry& geometry) {
  const bool one_group = geometry.rows_start_groups && geometry.groups_per_row <= 1;
  return divisor(one_group ? int64_t{1} << 62 : geometry.spec.group_size);
}

void launch_decode(Job& job, Resident weight, DecodeArguments arguments, void* out) {
  arguments.in_octets = arguments.weight.ragged == 0 &&
                        arguments.weight.columns <= kLongestFastRow && arguments.inner == 1 &&
                        arguments.out.aligned != 0 && arguments.columns % kOctet == 0 &&
                        arguments.first_column % kBlock == 0;
  job.launch(weight.variant(Kind::kDecode),
             ceil_div(arguments.rows, kLanes) * ceil_div(arguments.columns, kDecodedStrip),
             arguments, {weight.bytes, out});
}

}  // namespace

bool is_regular(const Geometry& geometry) {
  return geometry.rows_start_groups && group_divisor(geometry).shift >= 0 &&
         (!geometry.spec.is_nested() || (geometry.inner == 1 && geometry.super_shift >= 0));
}

WeightArguments describe_weight(const Geometry& geometry) {
  const Spec& spec = geometry.spec;
  const auto field = [&](Field which) {
    return FieldArguments{geometry[which].at, geometry[which].row_bytes};
  };
  return {.rows = geometry.rows,
          .columns = geometry.columns,
          .blocks = geometry.blocks,
          .inner = geometry.inner,
          .groups_per_row = geometry.groups_per_row,
          .rows_start_groups = geometry.rows_start_groups,
          .ragged = geometry.group_alignment() < kOctet,
          .regular = is_regular(geometry),
          .group = group_divisor(geometry),
          .super_group = divisor(spec.scales.super_group),
          .table_at = spec.own_table ? geometry.table_at : 0,
          .nested_table_at = spec.own_nested_table ? geometry.nested_table_at : 0,
          .scales = field(Field::kScales),
          .offsets = field(Field::kOffsets),
          .super_scales = field(Field::kSuperScales),
          .super_offsets = field(Field::kSuperOffsets),
          .codes_at = geometry.codes_at,
          .places_at = geometry.places_at,
          .section_rows = spec.section_rows};
}

void add_dequantize(Job& job, Resident weight, const MutableArrayView& out) {
  const Geometry& geometry = *weight.geometry;
  launch_decode(job, weight,
                {.weight = describe_weight(geometry),
                 .first_row = 0,
                 .rows = geometry.matrices * geometry.rows,
                 .first_column = 0,
                 .columns = geometry.columns,
                 .inner = geometry.inner,
                 .saturates = 1,
                 .out = describe(out),
                 .in_octets = 0},
                out.data);
}

void add_decode(Job& job, Resident weight, Rectangle part, DType dtype, void* out) {
  launch_decode(job, weight,
                {.weight = describe_weight(*weight.geometry),
                 .first_row = part.first_row,
                 .rows = part.rows,
                 .first_column = part.first_column,
                 .columns = part.columns,
                 .inner = 1,
                 .saturates = 0,
                 .out = {static_cast<int64_t>(dtype), is_aligned(out)},
                 .in_octets = 0},
                out);
}

void add_embedding(Job& job, const ArrayView& ids, Resident table, const MutableArrayView& out) {
  const EmbeddingArguments arguments{.weight = describe_weight(*table.geometry),
                                     .transposed = table.spec().axis == 0,
                                     .ids_dtype = static_cast<int64_t>(ids.dtype),
                                     .out = describe(out)};
  job.launch(table.variant(Kind::kEmbedding), element_count(ids.shape), arguments,
             {ids.data, table.bytes, out.data, fault_word(job.queue())});
}

void* fault_word(Queue& queue) {
  void* word = queue.fault_word();
  return word != nullptr ? word : queue.allocate(sizeof(int32_t));
}

}  // namespace packmul::detail::gpu
