// From a custom call's buffers and attributes to a checked problem. Anyone can call a handler, so
// nothing is trusted: a mismatch throws std::invalid_argument before any memory is touched.
#pragma once

#include <span>
#include <string_view>

#include "common/problem.h"

namespace xdnn {

using Integers = std::span<const std::int64_t>;

// jax_xpu_dnn/core/call.py describes the order of the operands.
struct Call {
  std::vector<Array> operands, results;
  std::string_view steps;  // Names with commas between them; ":quantized" may follow a name.
  Integers index_strides;  // For each dropout step, one for each axis of the result.
  bool zero_points, highest_precision;
};

Convolution decode_convolution(Pass pass, Call call, Integers stride, Integers dilation,
                               Integers padding, Index groups);

Matmul decode_matmul(Call call, Integers lhs_labels, Integers rhs_labels, Integers result_labels);

}  // namespace xdnn
