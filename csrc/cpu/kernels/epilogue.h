// Takes finished sums through the steps and into the result, a patch at a time. A step is one pass
// over the patch, unless it can ride along with the first or the last.
#pragma once

#include "cpu/kernels/dropout.h"
#include "cpu/kernels/math.h"

namespace xdnn::cpu {
namespace {

template <class Real, Op kOp, int Operands>
[[gnu::flatten, gnu::noinline]] void apply_step(const Patch<Real>& patch,
                                                const PatchOperand<Real>& a,
                                                const PatchOperand<Real>& b) {
  using V = Vector<Real>;
  const Index rows = patch.row_count, columns = patch.columns;
  if ((Operands < 1 || a.same_in_all_rows) && (Operands < 2 || b.same_in_all_rows)) {
    for (Index n = 0; n < columns; n += kLanes<Real>) {
      const V x = Operands > 0 ? a.at(0, n) : V{}, y = Operands > 1 ? b.at(0, n) : V{};
      for (Index m = 0; m < rows; ++m) {
        Real* values = patch.rows[m] + n;
        store(values, apply_op<Math<Real>>(kOp, load<V>(values), x, y));
      }
    }
    return;
  }
  const Index a_step = a.step, b_step = Operands > 1 ? b.step : 0;
  for (Index m = 0; m < rows; ++m) {
    Real* row = patch.rows[m];
    const Real *first = a.row(m), *second = Operands > 1 ? b.row(m) : row;
    for (Index n = 0; n < columns; n += kLanes<Real>) {
      const V x = load<V>(first + n * a_step), y = load<V>(second + n * b_step);
      store(row + n, apply_op<Math<Real>>(kOp, load<V>(row + n), x, y));
    }
  }
}

template <class Real>
void apply_steps(const StepView* first, const StepView* end, const Patch<Real>& patch) {
  PatchOperand<Real> a, b;
  for (const StepView* step = first; step != end; ++step) {
    const auto fetch = [&](int count) {
      if (step->quantized) {
        a.dequantize(step->operands, patch, b);
      } else if (count > 0) {
        a.fetch(step->operands[0], patch);
      }
      if (count > 1) b.fetch(step->operands[step->quantized ? 3 : 1], patch);
    };
    switch (step->op) {
#define XDNN_CASE(op, name, operands)                \
  case Op::op:                                       \
    fetch(operands);                                 \
    apply_step<Real, Op::op, operands>(patch, a, b); \
    break;
      XDNN_OPS(XDNN_CASE)
#undef XDNN_CASE
      case Op::kDropout:
        apply_dropout(step->operands, patch, a);
    }
  }
}

// The commonest steps at the two ends of a chain, which ride along with reading and writing the
// patch. But for the residual, their operands are the same in all rows.
struct EndSteps {
  const Sums* integers = nullptr;  // If the patch still holds these.
  const StepOperand *scale = nullptr, *second_scale = nullptr, *bias = nullptr;
  const StepOperand *residual = nullptr, *residual_scale = nullptr;
  bool relu = false;
  const StepOperand* quantize = nullptr;
};

inline bool rides_along(const StepView& step, Op op, int operands) {
  bool fits = step.op == op && !step.quantized;
  for (int i = 0; fits && i < operands; ++i) fits = step.operands[i].axis_count == 0;
  return fits;
}

// A residual rides along if it has the result's type, and so can be read like the result is
// written.
inline bool is_residual(const StepView& step, DType result_type) {
  const bool adds =
      step.op == Op::kAdd || (step.op == Op::kSum && step.operands[1].axis_count == 0);
  return adds && !step.quantized && step.operands[0].type == result_type &&
         step.operands[0].column_stride == 1;
}

template <class Real>
[[gnu::noinline]] Vector<Real> column_values(const StepOperand& operand, Index column,
                                             Index count) {
  const Byte* source = operand.data + column * operand.column_stride * size_of(operand.type);
  Vector<Real> values;
  with_type(operand.type, [&](auto tag) {
    values = load_as<Real, tag()>(source, operand.column_stride ? count : 1);
  });
  return operand.column_stride ? values : splat(values[0]);
}

// Takes the patch through `ends` to the rows `targets`.
template <class Real, DType Type>
[[gnu::flatten, gnu::noinline]] void sweep(Byte* const* targets, const Patch<Real>& patch,
                                           const EndSteps& ends) {
  using V = Vector<Real>;
  const auto step = [](Op op, V v, V a = V{}, V b = V{}) {
    return apply_op<Math<Real>>(op, v, a, b);
  };
  const Index rows = patch.row_count;
  const bool integers = ends.integers, relu = ends.relu, quantize = ends.quantize;
  const std::int32_t* column_sums = integers ? ends.integers->column_sums : nullptr;
  const std::int32_t* zeros = column_sums ? ends.integers->row_zeros + patch.first_row : nullptr;
  const Byte* residuals[kPatchRows];
  const bool residual = ends.residual;
  for (Index m = 0; residual && m < rows; ++m) {
    const Index offset = ends.residual->row_offset(patch.result_rows[m]) + patch.column;
    residuals[m] = ends.residual->data + offset * size_of(Type);
  }
  for_vectors<kLanes<Real>>(patch.columns, [&](Index n, auto count) {
    const auto values = [&](const StepOperand* operand, Real neutral) {
      if (!operand) return splat(neutral);
      if (operand->type != patch.kType || count < kLanes<Real>)
        return column_values<Real>(*operand, patch.column + n, count);
      const auto* own = reinterpret_cast<const Real*>(operand->data);
      return operand->column_stride ? load<V>(own + patch.column + n) : splat(*own);
    };
    const V residual_scale = values(ends.residual_scale, 1);
    const V scale = values(ends.scale, 1), second_scale = values(ends.second_scale, 1);
    const V bias = values(ends.bias, -0.0), out_scale = values(ends.quantize, 1);
    const V out_zero = values(quantize ? ends.quantize + 1 : nullptr, 0);
    const Words shares = zeros ? load<Words>(column_sums + patch.first_column + n) : Words{};
    for (Index m = 0; m < rows; ++m) {
      V v = load<V>(patch.rows[m] + n);
      if constexpr (sizeof(Real) == 4) {
        if (zeros) v = V(Words(v) - std::uint32_t(zeros[m]) * shares);
        if (integers) v = __builtin_convertvector(Ints(v), V);
      }
      v = step(Op::kAdd, step(Op::kMul, step(Op::kMul, v, scale), second_scale), bias);
      if (residual)
        v = step(Op::kSum, v, load_as<Real, Type>(residuals[m] + n * size_of(Type), count),
                 residual_scale);
      if (relu) v = step(Op::kRelu, v);
      if (quantize) v = step(Op::kQuantize, v, out_scale, out_zero);
      store_as<Real, Type>(targets[m] + n * size_of(Type), v, count);
    }
  });
}

template <class Real>
void store_patch(Rows to, DType type, const Patch<Real>& patch, const EndSteps& ends) {
  Byte* targets[kPatchRows];
  for (Index m = 0; m < patch.row_count; ++m)
    targets[m] = to[patch.result_rows[m]] + patch.column * size_of(type);
  with_type(type, [&](auto tag) { sweep<Real, tag()>(targets, patch, ends); });
}

template <class Real>
void finish_patches(const Epilogue& epilogue, const Sums& sums) {
  const EndSteps plain = {.integers = sums.type == DType::kI32 ? &sums : nullptr};
  const StepView *first = epilogue.steps, *end = first + epilogue.step_count;
  const auto take_first = [&](Op op) {
    return first != end && rides_along(*first, op, 1) ? first++->operands : nullptr;
  };
  const auto take_last = [&](Op op, int operands) {
    return first != end && rides_along(end[-1], op, operands) ? --end : nullptr;
  };
  const EndSteps head = {plain.integers, take_first(Op::kMul), take_first(Op::kMul),
                         take_first(Op::kAdd)};
  const bool has_head = head.integers || first != epilogue.steps;
  const StepView* quantize = take_last(Op::kQuantize, 2);
  const bool relu = take_last(Op::kRelu, 0);
  const StepView* sum =
      first != end && is_residual(end[-1], epilogue.result_type) ? --end : nullptr;
  EndSteps tail = first == end ? head : EndSteps{};
  tail.residual = sum ? sum->operands : nullptr;
  tail.residual_scale = sum && sum->op == Op::kSum ? sum->operands + 1 : nullptr;
  tail.relu = relu;
  tail.quantize = quantize ? quantize->operands : nullptr;

  Patch<Real> patch;
  for (Index n = 0; n < sums.columns; n += kPatchColumns) {
    patch.first_column = n;
    patch.column = sums.column + n;
    patch.columns = smaller(sums.columns - n, kPatchColumns);
    patch.padded_columns = round_up(patch.columns, kLanes<Real>);
    for (Index row = 0; row < sums.row_count; row += kPatchRows) {
      patch.first_row = row;
      patch.row_count = smaller(sums.row_count - row, kPatchRows);
      patch.result_rows = sums.result_rows + row;
      Byte* own[kPatchRows];
      for (Index m = 0; m < patch.row_count; ++m) {
        own[m] = sums.rows[row + m] + n * sizeof(Real);
        patch.rows[m] = reinterpret_cast<Real*>(own[m]);
      }
      if (epilogue.accumulator.data)
        store_patch(epilogue.accumulator, epilogue.accumulator_type, patch, plain);
      if (first != end) {
        if (has_head) sweep<Real, Patch<Real>::kType>(own, patch, head);
        apply_steps(first, end, patch);
      }
      store_patch(epilogue.result, epilogue.result_type, patch, tail);
    }
  }
}

inline void store_integers(Rows result, const Sums& sums) {
  for (Index m = 0; m < sums.row_count; ++m) {
    Byte* target = result[sums.result_rows[m]] + 4 * sums.column;
    for_vectors<kWordLanes>(sums.columns, [&](Index n, auto count) {
      Words values = load<Words>(sums.rows[m] + 4 * n);
      if (sums.column_sums)
        values -= std::uint32_t(sums.row_zeros[m]) * load<Words>(sums.column_sums + n);
      store_first(target + 4 * n, values, 4 * count);
    });
  }
}

void finish(const Epilogue& epilogue, const Sums& sums) {
  if (sums.type == DType::kF64) return finish_patches<double>(epilogue, sums);
  const bool exact =
      sums.type == DType::kI32 && epilogue.result_type == DType::kI32 && epilogue.step_count == 0;
  exact ? store_integers(epilogue.result, sums) : finish_patches<float>(epilogue, sums);
}

}  // namespace
}  // namespace xdnn::cpu
