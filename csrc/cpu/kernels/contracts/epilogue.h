// The contract of the epilogue, which takes finished sums through the steps and into the result.
#pragma once

#include "common/post_ops.h"
#include "common/step_operand.h"
#include "cpu/kernels/contracts/views.h"

namespace xdnn::cpu {

struct StepView {
  Op op;
  bool quantized;
  // Dropout has one more than its own: the element's index, without data.
  const StepOperand* operands;
};

struct Epilogue {
  const StepView* steps;
  Index step_count;
  Rows result, accumulator;
  DType result_type, accumulator_type;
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
