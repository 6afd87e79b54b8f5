// Reads or writes sums in one pass, with the steps that can ride along.
#pragma once

#include "cpu/kernels/epilogue/patch.h"
#include "cpu/kernels/simd/math.h"

namespace xdnn::cpu {
namespace {

// The commonest steps at the two ends of a chain, which ride along with reading and writing the
// patch. But for the residual, their operands are the same in all rows.
struct EndSteps {
  const Sums* integers = nullptr;  // If the patch still holds these.
  const StepOperand *scale = nullptr, *second_scale = nullptr, *bias = nullptr;
  const StepOperand *residual = nullptr, *residual_scale = nullptr;
  bool relu = false;
  const StepOperand* quantize = nullptr;

  // Then there is so little arithmetic that the order of the stores decides the speed.
  bool is_light() const {
    return !integers && !scale && !quantize && !(residual_scale && residual_scale->column_stride);
  }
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
[[gnu::noinline]] Vector<Real> converted_values(const StepOperand& operand, Index column,
                                                Index count) {
  const Byte* source = operand.data + column * operand.column_stride * size_of(operand.type);
  Vector<Real> values;
  with_type(operand.type, [&](auto tag) {
    values = load_as<Real, tag()>(source, operand.column_stride ? count : 1);
  });
  return operand.column_stride ? values : splat(values[0]);
}

template <class Real>
XDNN_INLINE Vector<Real> operand_values(const StepOperand& operand, Index column, Index count) {
  if (operand.type != Patch<Real>::kType || count < kLanes<Real>)
    return converted_values<Real>(operand, column, count);
  const auto* own = reinterpret_cast<const Real*>(operand.data);
  return operand.column_stride ? load<Vector<Real>>(own + column) : splat(*own);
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
      return operand ? operand_values<Real>(*operand, patch.column + n, count) : splat(neutral);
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

// Takes f32 sums through light steps to the result, row by row. `bias` has their columns.
template <DType Type, bool kHasSteps>
[[gnu::flatten, gnu::noinline]] void stream_rows(Rows to, const Sums& sums, const EndSteps& ends,
                                                 const float* bias) {
  constexpr Index kSize = size_of(Type);
  const Index columns = sums.columns;
  const bool relu = ends.relu;
  const Floats residual_scale =
      ends.residual_scale ? converted_values<float>(*ends.residual_scale, 0, 1) : splat(1.f);
  for (Index m = 0; m < sums.row_count; ++m) {
    const Index row = sums.result_rows[m];
    const Byte* source = sums.rows[m];
    Byte* target = to[row] + sums.column * kSize;
    const Byte* residual =
        kHasSteps && ends.residual
            ? ends.residual->data + (ends.residual->row_offset(row) + sums.column) * kSize
            : nullptr;
    const auto value = [&](Index n, Index count) {
      Floats v = load<Floats>(source + 4 * n);
      if constexpr (!kHasSteps) return v;
      if (bias) v += load<Floats>(bias + n);
      if (residual) v += residual_scale * load_as<float, Type>(residual + n * kSize, count);
      return relu ? apply_op<Math<float>>(Op::kRelu, v, v, v) : v;
    };
    Index n = 0;
    for (; n + 2 * kWordLanes <= columns; n += 2 * kWordLanes)
      store_pair<Type>(target + n * kSize, value(n, kWordLanes), value(n + kWordLanes, kWordLanes));
    for_vectors<kWordLanes>(columns - n, [&](Index i, auto count) {
      store_as<float, Type>(target + (n + i) * kSize, value(n + i, count), count);
    });
  }
}

// Returns whether the result's type and the steps are such that this could be done.
inline bool stream(Rows to, DType type, const Sums& sums, const EndSteps& ends) {
  constexpr Index kMostColumns = 1024;
  if (!is_float(type) || type == DType::kF64 || !ends.is_light()) return false;
  float bias[kMostColumns];
  if (ends.bias) {
    if (sums.columns > kMostColumns) return false;
    for_vectors<kWordLanes>(sums.columns, [&](Index n, Index count) {
      store(bias + n, operand_values<float>(*ends.bias, sums.column + n, count));
    });
  }
  with_type(type, [&](auto tag) {
    if constexpr (is_float(tag()) && tag() != DType::kF64) {
      const bool has_steps = ends.bias || ends.residual || ends.relu;
      (has_steps ? stream_rows<tag(), true>
                 : stream_rows<tag(), false>)(to, sums, ends, ends.bias ? bias : nullptr);
    }
  });
  return true;
}

template <class Real>
void store_patch(Rows to, DType type, const Patch<Real>& patch, const EndSteps& ends) {
  Byte* targets[kPatchRows];
  if constexpr (sizeof(Real) == 4) {
    std::memcpy(targets, patch.rows, sizeof targets);
    const Sums sums = {targets,     patch.result_rows, patch.row_count,
                       patch.kType, patch.column,      patch.columns};
    if (stream(to, type, sums, ends)) return;
  }
  for (Index m = 0; m < patch.row_count; ++m)
    targets[m] = to[patch.result_rows[m]] + patch.column * size_of(type);
  with_type(type, [&](auto tag) { sweep<Real, tag()>(targets, patch, ends); });
}

}  // namespace
}  // namespace xdnn::cpu
