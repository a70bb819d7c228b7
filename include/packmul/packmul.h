// The whole public interface.
#pragma once

#include "packmul/array.h"
#include "packmul/borrow.h"
#include "packmul/cuda.h"
#include "packmul/decoder.h"
#include "packmul/error.h"
#include "packmul/format.h"
#include "packmul/grouped.h"
#include "packmul/layout.h"
#include "packmul/model.h"
#include "packmul/ops.h"
#include "packmul/quantize.h"
#include "packmul/runtime.h"
#include "packmul/tensor.h"
