// Rounding a layer's weight so that its outputs, rather than its values, change least.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "encode/method.h"

namespace packmul::detail {

/// The second moments H of a matrix's inputs, as the factors of `H[order][:, order] = F' D F`,
/// where F is lower triangular with a unit diagonal, and D is diagonal.
struct InputStatistics {
  ArrayView order;       ///< Integers [in]: the columns, in the order that they are rounded in.
  ArrayView feedback;    ///< float32 [in, in]: F. Only what is below its diagonal is read.
  ArrayView importance;  ///< float32 [in]: D, put back in the order of the columns.
};

/// Gives one matrix's statistics, if it has any. They must last until the next call.
using StatisticsSource = std::function<std::optional<InputStatistics>(int64_t matrix)>;

/// Codes and scales for a matrix [out, in] or a stack of them. One without statistics gets just
/// what `search` gives it.
Parts encode_calibrated(const Encoding& encoding, const ArrayView& w, bool double_quant,
                        const StatisticsSource& statistics);

}  // namespace packmul::detail
