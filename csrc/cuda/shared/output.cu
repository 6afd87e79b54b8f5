#include "cuda/shared/output.h"

#include <optional>

#include "gpu/device/epilogue.h"

namespace xdnn::cuda {
namespace {

std::optional<ColumnValues> column_values(const Array& array, const Contraction& problem) {
  const bool wide = array.type == DType::kF32, shared = array.elements() == 1;
  if (!wide && array.type != problem.lhs.type) return {};
  if (!shared && (array.elements() != array.shape.back() || !is_aligned(array.data, 16))) return {};
  return ColumnValues{array.data, wide, shared};
}

std::optional<InlineStep> inline_step(const Step& step, const Contraction& problem) {
  if (step.quantized) return {};
#define XDNN_IS(name) step.op == Op::name ||
  if (XDNN_INLINE_ACTIVATIONS(XDNN_IS) false) return InlineStep{step.op};
  if (XDNN_INLINE_BINARIES(XDNN_IS) false) {
    if (const auto values = column_values(step.operands[0], problem))
      return InlineStep{step.op, *values};
  }
#undef XDNN_IS
  if (step.op != Op::kAdd && step.op != Op::kSum) return {};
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
  float* const sums = stream.scratch<float>(result.elements());
  launch({nullptr, sums, columns});
  gpu::finish(problem, sums, stream);
}

}  // namespace xdnn::cuda
