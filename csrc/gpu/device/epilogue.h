// From sums to the result on a GPU: every step, the accumulator and the one rounding.
//
// The result counts as a matrix: a column is a position on its last axis, and a row the flat index
// over the others. A leading bias and ReLU are part of the kernel's arguments. Any other steps are
// a program in device memory, so a chain may have any length and its operands any broadcast.
#pragma once

#include "common/philox.h"
#include "common/problems/contraction.h"
#include "common/step_operand.h"
#include "gpu/device/numbers.h"

namespace xdnn::gpu {

// Like `StepOperand::row_offset`, for axes in device memory, and with the column's offset added.
XDNN_DEVICE Index element_offset(const StepOperand& operand, Index row, Index column) {
  Index total = column * operand.column_stride;
#pragma unroll 1
  for (int i = 0; i < operand.axis_count; ++i) {
    const RowAxis axis = global(operand.axes)[i];
    total += axis.offset(row);
  }
  return total;
}

struct ProgramStep {
  const StepOperand* operands;  // Dropout has one more than in `Step`: the element's index.
  Op op;
  int operand_count;  // A quantized operand counts as one.
  bool quantized;
};

// The first `count` of four neighbours, `stride` elements apart.
XDNN_DEVICE Float4 gather(const Byte* data, DType type, Index index, Index stride, int count) {
  if (stride == 1 && count == 4 && is_aligned(data + index * size_of(type), 4 * size_of(type)))
    return load4(data, type, index);
  const float first = load(data, type, index);
  Float4 v = {first, first, first, first};
  if (stride == 0) return v;
#pragma unroll 1
  for (int i = 1; i < count; ++i) {
    const float next = load(data, type, index + i * stride);
    v = {v[0], i == 1 ? next : v[1], i == 2 ? next : v[2], next};
  }
  return v;
}

XDNN_DEVICE void scatter(Byte* data, DType type, Index index, Float4 v, int count) {
  if (count == 4 && is_aligned(data + index * size_of(type), 4 * size_of(type)))
    return store4(data, type, index, v);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    store(data, type, index + i, v[0]);
    v = {v[1], v[2], v[3], 0};
  }
}

// For code that gathers in many places.
XDNN_DEVICE_CALL Float4 gather_call(const Byte* data, DType type, Index index, Index stride,
                                    int count) {
  return gather(data, type, index, stride, count);
}

XDNN_DEVICE_CALL Float4 fetch(const StepOperand* operand, Index row, Index column, int count) {
  operand = global(operand);
  return gather(operand->data, operand->type, element_offset(*operand, row, column),
                operand->column_stride, count);
}

XDNN_DEVICE_CALL std::uint32_t fetch_word(const StepOperand* operand, Index row, Index column) {
  operand = global(operand);
  return reinterpret_cast<const std::uint32_t*>(
      global(operand->data))[element_offset(*operand, row, column)];
}

XDNN_DEVICE Float4 drop_out(const StepOperand* operands, Index row, Index column, Float4 v,
                            int count) {
  const Float4 rates = fetch(operands, row, column, count);
  // Neighbours share a counter unless `vmap` gives each column its own key.
  bool one_key = true;
  for (int i = 1; i < kDropoutOperands; ++i) one_key &= operands[i].column_stride == 0;
  std::uint32_t key0 = 0, key1 = 0, words[4] = {};
  std::uint64_t offset = 0, counter = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const bool new_key = i == 0 || !one_key;
    if (new_key) {
      key0 = fetch_word(operands + 1, row, column + i);
      key1 = fetch_word(operands + 2, row, column + i);
      offset = std::uint64_t{fetch_word(operands + 4, row, column + i)} << 32 |
               fetch_word(operands + 3, row, column + i);
    }
    const std::uint64_t index =
        offset + element_offset(operands[kDropoutOperands], row, column + i);
    if (new_key || index >> 2 != counter) {
      counter = index >> 2;
      words[0] = std::uint32_t(counter), words[1] = std::uint32_t(counter >> 32);
      words[2] = words[3] = 0;
      philox(words, key0, key1, [](std::uint32_t x, std::uint32_t factor) {
        return std::uint32_t(std::uint64_t{x} * factor >> 32);
      });
    }
    const std::uint32_t word =
        index & 2 ? (index & 1 ? words[3] : words[2]) : (index & 1 ? words[1] : words[0]);
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const float rate = rates[lane];
      if (lane == i)
        v[lane] = rate < 1 && word >= dropout_threshold(rate) ? v[lane] / (1 - rate) : 0;
    }
  }
  return v;
}

XDNN_DEVICE_CALL Float4 run_steps(const ProgramStep* step, const ProgramStep* end, Index row,
                                  Index column, Float4 v, int count) {
  for (step = global(step); step != end; ++step) {
    const StepOperand* operand = global(step->operands);
    Float4 a = {}, b = {};
    if (step->operand_count > 0) a = fetch(operand++, row, column, count);
    if (step->quantized) {
      const Float4 scale = fetch(operand++, row, column, count);
      const Float4 zero = fetch(operand++, row, column, count);
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = (a[i] - zero[i]) * scale[i];
    }
    if (step->operand_count > 1) b = fetch(operand, row, column, count);
    switch (step->op) {
#define XDNN_CASE(op, name, operands)                                                         \
  case Op::op:                                                                                \
    v = {apply_op<Math>(Op::op, v[0], a[0], b[0]), apply_op<Math>(Op::op, v[1], a[1], b[1]),  \
         apply_op<Math>(Op::op, v[2], a[2], b[2]), apply_op<Math>(Op::op, v[3], a[3], b[3])}; \
    break;
      XDNN_OPS(XDNN_CASE)
#undef XDNN_CASE
      case Op::kDropout:
        v = drop_out(operand, row, column, v, count);
    }
  }
  return v;
}

struct Epilogue {
  Byte *result, *accumulator;  // The second may be null.
  const Byte* bias;            // One for each column, or null.
  const ProgramStep *steps, *steps_end;
  Index columns;
  DType result_type, accumulator_type, bias_type;
  bool relu;
  float ceiling;  // Of the ReLU: 6 or infinity.

  XDNN_INLINE bool has_steps() const { return bias || relu || steps != steps_end; }

  // Whether sums of `type` are the whole result as they are.
  XDNN_INLINE bool is_plain(DType type) const {
    return result_type == type && !accumulator && !has_steps();
  }

  XDNN_DEVICE Float4 biases(Index column, int count = 4) const {
    return bias ? gather(bias, bias_type, column, 1, count) : Float4{-0.f, -0.f, -0.f, -0.f};
  }

  XDNN_DEVICE Float4 activate(Float4 v, Float4 biases) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      v[i] += biases[i];
      if (relu) v[i] = v[i] < 0 ? 0 : v[i] > ceiling ? ceiling : v[i];
    }
    return v;
  }

  // Finishes `count` neighbours in a row, from 1 to 4.
  XDNN_DEVICE void store4(Index row, Index column, Float4 sums, int count = 4) const {
    const Index index = row * columns + column;
    if (accumulator) scatter(accumulator, accumulator_type, index, sums, count);
    Float4 v = activate(sums, biases(column, count));
    if (steps != steps_end) v = run_steps(steps, steps_end, row, column, v, count);
    scatter(result, result_type, index, v, count);
  }

  XDNN_DEVICE void store(Index row, Index column, float sum) const {
    store4(row, column, {sum, 0, 0, 0}, 1);
  }

  // Whether integer sums go to the result as they are, modulo 2^32.
  XDNN_INLINE bool wraps() const { return result_type == DType::kI32 && !has_steps(); }

  XDNN_DEVICE void store_integer(Index row, Index column, std::int64_t sum) const {
    if (!wraps()) return store(row, column, float(sum));
    reinterpret_cast<std::int32_t*>(global(result))[row * columns + column] = std::int32_t(sum);
  }
};

// Enqueues the upload of the program, if there is one. Refuses a problem with an f64 array.
Epilogue prepare_epilogue(const Problem& problem, Stream& stream);
Epilogue prepare_epilogue(const Contraction& problem, Stream& stream);

// Finishes the result from `parts` dense arrays of its shape, which are added in order. `sums` is
// aligned to 16 bytes.
void finish(const Contraction& problem, const float* sums, Stream& stream, Index parts = 1);
void finish(const Epilogue& epilogue, const float* sums, Index elements, Stream& stream,
            Index parts);

}  // namespace xdnn::gpu
