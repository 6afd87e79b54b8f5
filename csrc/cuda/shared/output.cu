#include "cuda/shared/output.h"

#include <optional>

#include "common/fast_steps.h"
#include "gpu/device/epilogue.h"

namespace xdnn::cuda {
namespace {

// For an operand that is the same in all rows. Nothing if the kernels cannot read it.
std::optional<ColumnValues> column_values(const Array& array, const Contraction& problem) {
  const bool wide = array.type == DType::kF32, shared = array.elements() == 1;
  if (!wide && array.type != problem.lhs.type) return {};
  if (!shared && !is_aligned(array.data, 16)) return {};
  return ColumnValues{array.data, wide, shared};
}

std::optional<InlineStep> inline_step(const Step& step, const Contraction& problem) {
  const StepMatcher matcher(problem, problem.result.rank() - 1);
#define XDNN_IS(name) step.op == Op::name ||
  const bool has_code = XDNN_INLINE_ACTIVATIONS(XDNN_IS) XDNN_INLINE_ARITHMETIC(XDNN_IS) false;
#undef XDNN_IS
  if (has_code && (matcher.is_activation(step) || matcher.is_column_arithmetic(step))) {
    const auto values =
        step.operands.empty() ? ColumnValues{} : column_values(step.operands[0], problem);
    if (values) return InlineStep{step.op, *values};
  }
  if (!matcher.is_residual(step)) return {};
  const Array& residual = step.operands[0];
  const auto scale =
      step.op == Op::kSum ? column_values(step.operands[1], problem) : ColumnValues{};
  if (!scale || residual.type != problem.lhs.type || residual.shape != problem.result.shape ||
      !is_aligned(residual.data, 16))
    return {};
  return InlineStep{Op::kSum, *scale, residual.data};
}

}  // namespace

void with_output(const Contraction& problem, Stream& stream,
                 const std::function<void(const InlineEpilogue&)>& launch) {
  const Array &result = problem.result, &accumulator = problem.accumulator;
  const int columns = int(result.shape.back());
  InlineEpilogue output = {result.data, reinterpret_cast<float*>(accumulator.data), columns};
  for (const Step& step : problem.steps) {
    const auto inlined = inline_step(step, problem);
    if (inlined && output.step_count < InlineEpilogue::kMostSteps)
      output.steps[output.step_count++] = *inlined;
  }
  if (result.type == problem.lhs.type && output.step_count == std::ssize(problem.steps) &&
      (!accumulator.data || (accumulator.type == DType::kF32 && is_aligned(accumulator.data, 16))))
    return launch(output);
  if (result.type == DType::kF32 && problem.steps.empty() && !accumulator.data)
    return launch({nullptr, reinterpret_cast<float*>(result.data), columns});
  float* const sums = stream.workspace<float>(result.elements());
  launch({nullptr, sums, columns});
  gpu::finish(problem, sums, stream);
}

}  // namespace xdnn::cuda
