#include "gpu/device/epilogue.h"

#include <cstring>
#include <limits>
#include <span>
#include <vector>

#include "common/fast_steps.h"
#include "gpu/device/divisor.h"
#include "gpu/device/upload.h"

namespace xdnn::gpu {
namespace {

// An operand that is still to be placed in the program.
struct OperandLayout {
  const Array* array;
  RowAxes axes;
  Index column_stride;
};

template <class Stride>
OperandLayout lay_out(const Array* array, const Array& result, Stride stride) {
  const int last = result.rank() - 1;
  return {array, row_axes(result.shape, 0, last, stride), last < 0 ? 0 : stride(last)};
}

// The program is the steps, then their operands, then those operands' axes.
const ProgramStep* upload_program(std::span<const Step> steps, const Array& result,
                                  Stream& stream) {
  std::vector<OperandLayout> layouts;
  for (const Step& step : steps) {
    for (const Array& array : step.operands)
      layouts.push_back(lay_out(&array, result, [&](int axis) { return array.stride(axis); }));
    if (step.op == Op::kDropout)
      layouts.push_back(
          lay_out(nullptr, result, [&](int axis) { return step.index_strides[axis]; }));
  }
  const Index operands_at = steps.size() * sizeof(ProgramStep);
  const Index axes_at = operands_at + layouts.size() * sizeof(StepOperand);
  Index size = axes_at;
  for (const OperandLayout& layout : layouts) size += layout.axes.size() * sizeof(RowAxis);
  Byte* const device = stream.workspace<Byte>(size);

  std::vector<Byte> program;
  const auto append = [&](const auto& record) {
    static_assert(sizeof(record) % 8 == 0);
    program.resize(program.size() + sizeof(record));
    std::memcpy(&program[program.size() - sizeof(record)], &record, sizeof(record));
  };
  const auto* operands = reinterpret_cast<const StepOperand*>(device + operands_at);
  for (const Step& step : steps) {
    const bool dropout = step.op == Op::kDropout;
    const int count = int(step.operands.size());
    append(
        ProgramStep{operands, step.op, dropout ? 0 : count - 2 * step.quantized, step.quantized});
    operands += count + dropout;
  }
  const auto* axes = reinterpret_cast<const RowAxis*>(device + axes_at);
  for (const auto& [array, operand_axes, column_stride] : layouts) {
    append(StepOperand{array ? array->data : nullptr, axes, column_stride, int(operand_axes.size()),
                       array ? array->type : DType::kU32});
    axes += operand_axes.size();
  }
  for (const OperandLayout& layout : layouts) {
    for (const RowAxis& axis : layout.axes) append(axis);
  }
  upload(device, program, stream);
  return reinterpret_cast<const ProgramStep*>(device);
}

void refuse_f64(const Array& array) {
  if (array.type == DType::kF64)
    throw std::invalid_argument("the GPU kernels take no float64 array");
}

struct Finish {
  static constexpr int kThreads = 128;
  Epilogue epilogue;
  const float* sums;
  Index elements, parts;
  Divisor64 columns;

  XDNN_DEVICE void operator()(Item item) const {
    Index index = item.group() * kThreads + item.thread();
    if (index >= elements) return;
    float total = 0;
    for (Index part = 0; part < parts; ++part) total += global(sums)[part * elements + index];
    const Index column = columns.take(index);
    epilogue.store(index, column, total);
  }
};

// The same without any step, for four neighbours at a time.
struct AddQuads {
  static constexpr int kThreads = 128;
  const Float4* sums;
  Byte* result;
  DType type;
  Index quads, parts;

  XDNN_DEVICE void operator()(Item item) const {
    const Index index = item.group() * kThreads + item.thread();
    if (index >= quads) return;
    Float4 total = {};
    for (Index part = 0; part < parts; ++part) {
      const Float4 quad = global(sums)[part * quads + index];
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += quad[i];
    }
    store4(result, type, 4 * index, total);
  }
};

}  // namespace

Epilogue prepare_epilogue(const Contraction& problem, Stream& stream) {
  refuse_f64(problem.lhs), refuse_f64(problem.rhs);
  return prepare_epilogue(static_cast<const Problem&>(problem), stream);
}

Epilogue prepare_epilogue(const Problem& problem, Stream& stream) {
  refuse_f64(problem.result), refuse_f64(problem.accumulator);
  for (const Step& step : problem.steps) {
    for (const Array& operand : step.operands) refuse_f64(operand);
  }
  if (problem.kept_after > 0)
    throw std::invalid_argument("the GPU kernels keep an accumulator only before the steps");
  const Array& result = problem.result;
  Epilogue epilogue = {};
  epilogue.result = result.data, epilogue.result_type = result.type;
  epilogue.accumulator = problem.accumulator.data;
  epilogue.accumulator_type = problem.accumulator.type;
  epilogue.columns = result.rank() > 0 ? result.shape.back() : 1;

  // The kernels have code for a bias and a ReLU, both before the program.
  const StepMatcher matcher(problem, int(larger(result.rank() - 1, 0)));
  std::span<const Step> steps = problem.steps;
  if (const Step* step = matcher.leading_steps().bias;
      step && step->operands[0].elements() == epilogue.columns) {
    const Array& bias = step->operands[0];
    epilogue.bias = bias.data, epilogue.bias_type = bias.type;
    steps = steps.subspan(1);
  }
  if (!steps.empty() && (steps[0].op == Op::kRelu || steps[0].op == Op::kRelu6)) {
    epilogue.relu = true;
    epilogue.ceiling = steps[0].op == Op::kRelu ? std::numeric_limits<float>::infinity() : 6;
    steps = steps.subspan(1);
  }
  if (!steps.empty()) {
    epilogue.steps = upload_program(steps, result, stream);
    epilogue.steps_end = epilogue.steps + steps.size();
  }
  return epilogue;
}

void finish(const Contraction& problem, const float* sums, Stream& stream, Index parts) {
  finish(prepare_epilogue(problem, stream), sums, problem.result.elements(), stream, parts);
}

void finish(const Epilogue& epilogue, const float* sums, Index elements, Stream& stream,
            Index parts) {
  const DType type = epilogue.result_type;
  // With fewer elements, quads would leave most of a GPU idle.
  if (epilogue.is_plain(type) && elements % 4 == 0 && elements >= 1 << 16 &&
      is_aligned(epilogue.result, 4 * size_of(type))) {
    const AddQuads kernel = {reinterpret_cast<const Float4*>(sums), epilogue.result, type,
                             elements / 4, parts};
    return stream.launch(kernel, ceil_div(kernel.quads, AddQuads::kThreads));
  }
  stream.launch(Finish{epilogue, sums, elements, parts, Divisor64(epilogue.columns)},
                ceil_div(elements, Finish::kThreads));
}

}  // namespace xdnn::gpu
