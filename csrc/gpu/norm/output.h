// Where a norm's values go. Its kernels apply one step themselves: the sum with a whole array,
// which is how the gradient of a connection around the norm arrives. Other steps get a second pass,
// because their interpreter would make these kernels spill.
#pragma once

#include "gpu/device/epilogue.h"
#include "gpu/device/floats.h"

namespace xdnn::gpu {

struct NormOutput {
  FloatArray target, addend;

  XDNN_DEVICE void store(Index index, Float4 v, int count) const {
    if (addend) {
      const Float4 other = addend.load(index, count);
#pragma unroll
      for (int i = 0; i < 4; ++i) v[i] += other[i];
    }
    target.store(index, v, count);
  }
};

inline bool adds_whole_array(const Problem& problem) {
  const std::vector<Step>& steps = problem.steps;
  return steps.size() == 1 && steps[0].op == Op::kAdd && !steps[0].quantized &&
         steps[0].operands[0].shape == problem.result.shape;
}

// Calls `launch(output)`, for a kernel whose rows have that length, and finishes the result.
template <class Launch>
void write_result(const Problem& problem, Index length, Stream& stream, Launch launch) {
  const Array& result = problem.result;
  const auto is_narrow = [](DType type) { return is_float(type) && type != DType::kF64; };
  const std::vector<Step>& steps = problem.steps;
  const bool adds = adds_whole_array(problem) && is_narrow(steps[0].operands[0].type);
  if ((steps.empty() || adds) && !problem.accumulator.data && is_narrow(result.type))
    return launch(NormOutput{{result, length}, {adds ? steps[0].operands[0] : Array{}, length}});
  const Array values = {stream.workspace<Byte>(4 * result.elements()), DType::kF32, {}};
  launch(NormOutput{{values, length}, {Array{}, length}});
  finish(prepare_epilogue(problem, stream), floats(values), result.elements(), stream, 1);
}

}  // namespace xdnn::gpu
