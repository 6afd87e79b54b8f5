// The contract of the epilogue, which takes finished sums through the steps and into the result.
#pragma once

#include "common/post_ops.h"
#include "common/step_operand.h"
#include "cpu/kernels/contracts/views.h"

namespace xdnn::cpu {

struct StepView {
  Op op;
  bool quantized;
  // Dropout has an extra one at the end, without data, whose offsets are the elements' indices.
  const StepOperand* operands;
};

// The operands of the steps that start a chain, as in common/fast_steps.h. Any may be null.
struct LeadingSteps {
  const StepOperand *bias = nullptr, *mean = nullptr;
  const StepOperand *scale = nullptr, *second_scale = nullptr, *shift = nullptr;

  XDNN_INLINE bool is_empty() const { return !shift && at_most_shifts(); }
  XDNN_INLINE bool at_most_shifts() const { return !bias && !mean && !scale; }
};

// Those that end it. The residual has the result's type.
struct TrailingSteps {
  const StepOperand *residual = nullptr, *residual_scale = nullptr;
  bool relu = false;
  const StepOperand* quantize = nullptr;  // Its scale, followed by its zero point.

  XDNN_INLINE bool is_empty() const { return !residual && !relu && !quantize; }
};

struct Epilogue {
  LeadingSteps leading;
  const StepView *first_step, *end_step;  // Those in between, which take a pass each.
  TrailingSteps trailing;
  Rows result, accumulator;
  DType result_type, accumulator_type;

  XDNN_INLINE bool has_steps() const {
    return !leading.is_empty() || first_step != end_step || !trailing.is_empty();
  }
};

// Finished sums. The epilogue overwrites them, up to the next multiple of kMaxVectorBytes.
struct Sums {
  Byte* const* rows;
  const Index* result_rows;
  Index row_count;
  DType type;
  Index column, columns;
  // If set, `row_zeros[m] * column_sums[n]` is subtracted from the integer sums.
  const std::int32_t* row_zeros = nullptr;
  const std::int32_t* column_sums = nullptr;
};

}  // namespace xdnn::cpu
