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

/// How the errors of a matrix's outputs add up. The order is cut into blocks, which don't interact,
/// and each block into stages of `kStageRows`.
struct OutputStatistics {
  ArrayView order;  ///< Integers [out]: the rows, in the order that they are rounded in.
  /// float32 [out, block]: for each place in the order, how much of each error in its block's
  /// earlier stages it takes on.
  ArrayView shares;
};

struct Statistics {
  InputStatistics inputs;
  std::optional<OutputStatistics> outputs;
  /// float32 [out, in]: what to come close to, if not the matrix itself.
  std::optional<ArrayView> target;
};

/// Gives one matrix's statistics, if it has any. They must last until the next call.
using StatisticsSource = std::function<std::optional<Statistics>(int64_t matrix)>;

/// Codes and scales for a matrix [out, in] or a stack of them. One without statistics gets just
/// what `search` gives it.
Parts encode_calibrated(const Encoding& encoding, const ArrayView& w, bool double_quant,
                        const StatisticsSource& statistics);

}  // namespace packmul::detail
