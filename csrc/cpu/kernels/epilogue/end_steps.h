// One pass that reads or writes sums, and applies the steps at the two ends of a chain on the way.
#pragma once

#include "cpu/kernels/epilogue/patch.h"
#include "cpu/kernels/simd/math.h"

namespace xdnn::cpu {
namespace {

// What one pass does.
struct EndSteps : LeadingSteps, TrailingSteps {
  const Sums* integers = nullptr;  // Set if the patch holds integer sums that are to be converted.

  // Whether there is so little arithmetic that the order of the stores decides the speed.
  bool is_light() const {
    const auto varies = [](const StepOperand* operand) {
      return operand && operand->column_stride;
    };
    return !integers && !quantize && !varies(second_scale) && !varies(residual_scale);
  }
};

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
  const auto* values = reinterpret_cast<const Real*>(operand.data);
  return operand.column_stride ? load<Vector<Real>>(values + column) : splat(*values);
}

// `sweep` and `stream_rows` must round alike, because the width of a task decides between them.
// With one formula, every compiler fuses the same multiply-adds in both.
template <class Real, class V = Vector<Real>>
XDNN_INLINE V scale_and_shift(V v, V scale, V second_scale, V shift) {
  const auto step = [](Op op, V x, V a) { return apply_op<Math<Real>>(op, x, a, a); };
  return step(Op::kAdd, step(Op::kMul, step(Op::kMul, v, scale), second_scale), shift);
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
  const bool centres = ends.bias || ends.mean;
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
    const V bias = values(ends.bias, -0.0), mean = values(ends.mean, 0);
    const V shift = values(ends.shift, -0.0), out_scale = values(ends.quantize, 1);
    const V out_zero = values(quantize ? ends.quantize + 1 : nullptr, 0);
    const Words shares = zeros ? load<Words>(column_sums + patch.first_column + n) : Words{};
    for (Index m = 0; m < rows; ++m) {
      V v = load<V>(patch.rows[m] + n);
      if constexpr (sizeof(Real) == 4) {
        if (zeros) v = V(Words(v) - std::uint32_t(zeros[m]) * shares);
        if (integers) v = __builtin_convertvector(Ints(v), V);
      }
      if (centres) v = step(Op::kSub, step(Op::kAdd, v, bias), mean);
      v = scale_and_shift<Real>(v, scale, second_scale, shift);
      if (residual)
        v = step(Op::kSum, v, load_as<Real, Type>(residuals[m] + n * size_of(Type), count),
                 residual_scale);
      if (relu) v = step(Op::kRelu, v);
      if (quantize) v = step(Op::kQuantize, v, out_scale, out_zero);
      store_as<Real, Type>(targets[m] + n * size_of(Type), v, count);
    }
  });
}

// The operands of the leading steps in f32, over the columns of some sums.
struct ColumnOperands {
  static constexpr Index kMostColumns = 1024;
  float bias[kMostColumns], mean[kMostColumns], scale[kMostColumns], shift[kMostColumns];
};

// Which steps a copy of `stream_rows` has code for. The last two include the trailing steps.
enum class Streamed { kNoSteps, kShift, kAllLeadingSteps };

// Takes f32 sums through light steps to the result, row by row.
template <DType Type, Streamed kSteps>
[[gnu::flatten, gnu::noinline]] void stream_rows(Rows to, const Sums& sums, const EndSteps& ends,
                                                 const ColumnOperands& operands) {
  constexpr Index kSize = size_of(Type);
  constexpr bool kHasSteps = kSteps != Streamed::kNoSteps;
  const Index columns = sums.columns;
  const bool shifts = ends.shift, relu = ends.relu;
  const auto scalar = [](const StepOperand* operand) {
    return operand ? converted_values<float>(*operand, 0, 1) : splat(1.f);
  };
  const Floats second_scale = scalar(ends.second_scale),
               residual_scale = scalar(ends.residual_scale);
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
      if constexpr (kSteps == Streamed::kAllLeadingSteps) {
        v = v + load<Floats>(operands.bias + n) - load<Floats>(operands.mean + n);
        v = scale_and_shift<float>(v, load<Floats>(operands.scale + n), second_scale,
                                   load<Floats>(operands.shift + n));
      } else if (shifts) {
        v += load<Floats>(operands.shift + n);
      }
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

// Runs `stream_rows` if the result's type and the steps allow it, and returns whether it did.
inline bool stream(Rows to, DType type, const Sums& sums, const EndSteps& ends) {
  if (!is_float(type) || type == DType::kF64 || !ends.is_light()) return false;
  const bool has_leading = !ends.LeadingSteps::is_empty(), has_all = !ends.at_most_shifts();
  if (has_leading && sums.columns > ColumnOperands::kMostColumns) return false;
  ColumnOperands operands;
  const auto fetch = [&](float* values, const StepOperand* operand, float neutral) {
    for_vectors<kWordLanes>(sums.columns, [&](Index n, Index count) {
      store(values + n,
            operand ? operand_values<float>(*operand, sums.column + n, count) : splat(neutral));
    });
  };
  if (has_leading) fetch(operands.shift, ends.shift, -0.f);
  if (has_all) {
    fetch(operands.bias, ends.bias, -0.f);
    fetch(operands.mean, ends.mean, 0);
    fetch(operands.scale, ends.scale, 1);
  }
  with_type(type, [&](auto tag) {
    if constexpr (is_float(tag()) && tag() != DType::kF64) {
      using enum Streamed;
      if (has_all) return stream_rows<tag(), kAllLeadingSteps>(to, sums, ends, operands);
      const bool has_steps = has_leading || ends.residual || ends.relu;
      if (has_steps) return stream_rows<tag(), kShift>(to, sums, ends, operands);
      stream_rows<tag(), kNoSteps>(to, sums, ends, operands);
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
