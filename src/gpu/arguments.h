// What the host tells a kernel. Both sides compile this file, and every field is an int64_t,
// because a list of those is the one kind of structure that PyTorch can pass to Metal.
#pragma once

#include <cstdint>

#include "base/constant.h"

namespace packmul::detail::gpu {

/// A thread takes eight consecutive values at a time: an *octet*.
PACKMUL_CONSTANT int kOctet = 8;
PACKMUL_CONSTANT int kWarp = 32;
/// The side of a block's square of results, in `tiles`.
PACKMUL_CONSTANT int kTile = 64;
/// The inputs that `stages` takes at a time.
PACKMUL_CONSTANT int kStep = 64;
PACKMUL_CONSTANT int kMostStages = 10;
/// The columns of a panel that one block of `pack` takes, and one of `decode`.
PACKMUL_CONSTANT int kStrip = 256;
PACKMUL_CONSTANT int kDecodedStrip = 2048;
/// Up to this many columns, offsets within a panel fit 31 bits.
PACKMUL_CONSTANT int64_t kLongestFastRow = 1 << 26;

/// GPUs divide slowly, so a power of two comes with its logarithm. Other divisors have -1.
struct Divisor {
  int64_t by;
  int64_t shift;
};

/// A `Placement`.
struct FieldArguments {
  int64_t at;
  int64_t row_bytes;
};

/// A `Geometry`. The offsets of tables that the tensor doesn't bring itself are 0.
struct WeightArguments {
  int64_t rows;
  int64_t columns;
  int64_t blocks;
  int64_t inner;
  int64_t groups_per_row;
  int64_t rows_start_groups;
  int64_t ragged;   ///< Groups may end inside an octet.
  int64_t regular;  ///< Shifts alone lead from a column to its scales.
  Divisor group;
  Divisor super_group;
  int64_t table_at;
  int64_t nested_table_at;
  FieldArguments scales;
  FieldArguments offsets;
  FieldArguments super_scales;
  FieldArguments super_offsets;
  int64_t codes_at;
  int64_t places_at;
  int64_t section_rows;
};

/// A plain array.
struct ArrayArguments {
  int64_t dtype;
  int64_t aligned;  ///< It starts on a multiple of 16 bytes.
};

/// A plain factor of a product. It has a *line* for each row or output, which runs over the inputs.
struct OperandArguments {
  ArrayArguments array;
  int64_t matrix_stride;
  int64_t line_stride;
  int64_t input_stride;
  int64_t scaled;  ///< Each line has a float32 scale.
};

/// Rows that one block takes, all of which multiply the same matrix.
struct Band {
  int64_t first;
  int64_t count;
  int64_t matrix;
};

// In place of a matrix: rows of no local group, and rows that the group sizes make no sense of.
PACKMUL_CONSTANT int kOtherRows = -1;
PACKMUL_CONSTANT int kSpoiltRows = -2;

// What a product does with its extra array.
PACKMUL_CONSTANT int kNoExtra = 0;
PACKMUL_CONSTANT int kAddToEachRow = 1;
PACKMUL_CONSTANT int kAddToAll = 2;
PACKMUL_CONSTANT int kCopyOtherRows = 3;

struct ResultArguments {
  ArrayArguments array;
  int64_t outputs;
  int64_t extra;
  ArrayArguments extra_array;
};

struct ProductArguments {
  int64_t rows;
  int64_t depth;
  int64_t slice;  ///< The inputs that one block sums. Each slice has a result of its own.
  int64_t bands;
  int64_t listed_bands;     ///< They come from a table. Otherwise they cut the rows evenly.
  int64_t sums_over_bands;  ///< For `tgmm`: a band is a range of inputs, with a result of its own.
  int64_t across;           ///< The packed matrix's rows are the inputs.
  OperandArguments left;
  OperandArguments right;
  WeightArguments weight;
  ResultArguments result;
};

struct BandArguments {
  int64_t rows;
  int64_t groups;
  int64_t sizes_dtype;
  int64_t first_local;
  int64_t locals;
  int64_t height;  ///< 0 makes one band of each local group.
  int64_t bands;
};

/// Some rows, counted over all the matrices, by some columns.
struct DecodeArguments {
  WeightArguments weight;
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
  int64_t inner;  ///< The distance in the result between neighbours in a row.
  int64_t saturates;
  ArrayArguments out;
  int64_t in_octets;  ///< Each octet has one scale, and an aligned place in the result.
};

struct EmbeddingArguments {
  WeightArguments weight;
  int64_t transposed;
  int64_t ids_dtype;
  ArrayArguments out;
};

/// Float32 sums, to become some columns of a result.
struct FinishArguments {
  int64_t slices;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
  ResultArguments result;
};

struct ReorderArguments {
  int64_t rows;
  int64_t columns;
  int64_t places_at;
};

// What `encode` writes for each value.
PACKMUL_CONSTANT int kWriteCodes = 0;
PACKMUL_CONSTANT int kWriteValues = 1;
PACKMUL_CONSTANT int kWriteElements = 2;

/// An `Encoding` and its `Grouping`.
struct EncodeArguments {
  ArrayArguments in;
  int64_t groups;
  int64_t length;
  int64_t inner;
  int64_t group_size;
  int64_t per_line;
  int64_t team;  ///< Threads for each group: a power of two, up to a warp.
  int64_t scale_rule;
  int64_t grid_rounding;
  int64_t allows_nan;
  int64_t role;
  int64_t tensor_scale;  ///< The bits of a float32, like the next.
  int64_t tensor_range;
  int64_t uses_peak;  ///< Those two follow from the tensor's peak instead.
  int64_t nests;      ///< The values are `weight`'s scales, to be double-quantized.
  int64_t writes;
  ArrayArguments out;
  int64_t scale_type;
  int64_t keeps_constants;  ///< The scales' buffer is a packed tensor, which starts with them.
  WeightArguments weight;   ///< Where in their buffer the scales and offsets go.
};

struct PackArguments {
  WeightArguments weight;
  int64_t rows;  ///< Over all the matrices.
};

/// For the kernels that only walk an array.
struct WalkArguments {
  ArrayArguments array;
  int64_t count;
};

// What a kernel writes to the fault word, when it meets input that the host could not check.
PACKMUL_CONSTANT int kBadGroupSizes = 1;
PACKMUL_CONSTANT int kBadId = 2;
PACKMUL_CONSTANT int kBadValues = 3;

}  // namespace packmul::detail::gpu
