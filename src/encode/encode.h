// Running a method over a whole tensor, to get its codes and scales.
#pragma once

#include "encode/method.h"

namespace packmul::detail {

/// Codes and scales for all of `w`, before any double quantization.
Parts encode(const Encoding& given, const ArrayView& w);

/// The same, double-quantized if asked.
Parts encode(const Encoding& encoding, const ArrayView& w, bool double_quant);

/// What a method's `refine` starts from: the result of the format's default method.
Parts encode_by_default(const Encoding& encoding, const ArrayView& w, bool double_quant);

/// The `refine` of the method `search`.
Refine refine_by_search;

}  // namespace packmul::detail
