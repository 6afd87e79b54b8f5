#include "gpu/general/column_steps.h"

#include <limits>

#include "common/fast_steps.h"

namespace xdnn::gpu {
namespace {

ColumnOperand operand_of(const Step* step, int index = 0) {
  if (!step) return {};
  const Array& array = step->operands[index];
  return {array.data, array.type, array.elements() > 1};
}

}  // namespace

ColumnSteps ColumnSteps::of(const Problem& problem) {
  const StepMatcher matcher(problem, int(larger(problem.result.rank() - 1, 0)));
  const FastSteps fast = matcher.split([](const Step& step) {
    return step.op == Op::kQuantize || step.op == Op::kRelu || step.op == Op::kRelu6;
  });
  if (problem.accumulator.data || fast.mean || !fast.rest.empty()) return {};
  const DType type = problem.result.type;
  if (fast.quantize ? !is_byte(type) : !is_float(type)) return {};
  const bool relu6 = fast.activation && fast.activation->op == Op::kRelu6;
  return {.complete = true,
          .affine = fast.bias || fast.scale || fast.shift,
          .relu = fast.activation != nullptr,
          .ceiling = relu6 ? 6 : std::numeric_limits<float>::infinity(),
          .lowest = type == DType::kI8 ? -128.f : 0.f,
          .bias = operand_of(fast.bias),
          .scale = operand_of(fast.scale),
          .second_scale = operand_of(fast.second_scale),
          .shift = operand_of(fast.shift),
          .divisor = operand_of(fast.quantize),
          .zero_point = operand_of(fast.quantize, 1)};
}

}  // namespace xdnn::gpu
