#include "cpu/matmul/matrices.h"

#include <algorithm>

#include "cpu/gemm/output.h"

namespace xdnn::cpu {
namespace {

constexpr int kAbsent = MatmulAxis::kAbsent;

// Null if the columns are on the right already.
std::unique_ptr<const Matmul> with_sides_swapped(const Matmul& problem) {
  int last = problem.result.rank() - 1;
  while (last >= 0 && problem.axes[last].size == 1) --last;
  if (last < 0 || problem.axes[last].rhs != kAbsent) return nullptr;
  auto swapped = std::make_unique<Matmul>(problem);
  std::swap(swapped->lhs, swapped->rhs);
  swapped->bias_gradient_of_lhs = !problem.bias_gradient_of_lhs;
  for (MatmulAxis& axis : swapped->axes) std::swap(axis.lhs, axis.rhs);
  return swapped;
}

}  // namespace

bool Matrices::Axis::absorb(const Axis& outer) {
  if (outer.size == 1) return true;
  if (size == 1) strides = outer.strides;
  for (int role = 0; role < kRoles; ++role) {
    if (outer.strides[role] != strides[role] * size) return false;
  }
  size *= outer.size;
  return true;
}

Matrices::Axis Matrices::strided(const MatmulAxis& axis) const {
  const auto stride = [](const Array& array, int index) {
    return index == kAbsent ? 0 : array.stride(index);
  };
  return {axis.size,
          {stride(problem.lhs, axis.lhs), stride(problem.rhs, axis.rhs),
           stride(problem.lhs.zero_point, axis.lhs), stride(problem.rhs.zero_point, axis.rhs),
           stride(problem.result, axis.result)}};
}

void Matrices::append_outer(Axes& axes, const Axis& outer) {
  if (axes.empty() || !axes.back().absorb(outer)) axes.push_back(outer);
}

Matrices::Axis Matrices::take_largest(Axes& axes) {
  if (axes.empty()) return {};
  const auto largest =
      std::max_element(axes.begin(), axes.end(), [](auto& a, auto& b) { return a.size < b.size; });
  const Axis axis = *largest;
  axes.erase(largest, largest + 1);
  return axis;
}

// `axes` run from the innermost outward.
Index Matrices::flatten(const Axes& axes, Offsets& offsets) {
  Dimensions shape;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) shape.push_back(axis->size);
  const int rank = int(shape.size());
  for (int role = 0; role < kRoles; ++role) {
    offsets[role] =
        IndexMap(shape, 0, rank, [&](int i) { return axes[rank - 1 - i].strides[role]; });
  }
  return Array{.shape = shape}.elements();
}

Matrices::Matrices(const Matmul& original)
    : swapped_(with_sides_swapped(original)), problem(swapped_ ? *swapped_ : original) {
  const int rank = problem.result.rank();
  for (column_axis = rank; column_axis > 0; --column_axis) {
    const MatmulAxis& axis = problem.axes[column_axis - 1];
    const bool fits = axis.size == 1 ||
                      (axis.lhs == kAbsent && Output::can_merge_columns(problem, column_axis - 1));
    if (!fits || !column_.absorb(strided(axis))) break;
  }

  // Only one axis can be M. Any other that only A has becomes one of the fastest batch axes, so
  // that consecutive products share B.
  Axes row_axes, batch_axes, summed_axes;
  for (int i = column_axis - 1; i >= 0; --i) {
    append_outer(problem.axes[i].rhs == kAbsent ? row_axes : batch_axes, strided(problem.axes[i]));
  }
  row_ = take_largest(row_axes);
  row_axes.append(batch_axes);
  batches = flatten(row_axes, batch_offsets_);

  if (problem.lhs.elements() == 0) {
    depth_.size = 0;
  } else {
    for (int i = int(problem.axes.size()) - 1; i >= rank; --i)
      append_outer(summed_axes, strided(problem.axes[i]));
    depth_ = take_largest(summed_axes);
  }
  slices = flatten(summed_axes, slice_offsets_);
  rows = row_.size, depth = depth_.size, columns = column_.size;
}

Matrix Matrices::operand(Role role, Index batch, Index slice, const Axis& row,
                         const Axis& column) const {
  const Factor& values = role == kLhs ? problem.lhs : problem.rhs;
  const auto* zero = reinterpret_cast<const std::int32_t*>(values.zero_point.data);
  const Role zero_role = role == kLhs ? kLhsZero : kRhsZero;
  return {values.data +
              (batch_offsets_[role](batch) + slice_offsets_[role](slice)) * size_of(values.type),
          values.type,
          row.strides[role],
          column.strides[role],
          zero ? zero + batch_offsets_[zero_role](batch) : nullptr,
          row.strides[zero_role],
          column.strides[zero_role]};
}

Matrix Matrices::a(Index batch, Index slice) const {
  return operand(kLhs, batch, slice, row_, depth_);
}

Matrix Matrices::b(Index batch, Index slice) const {
  return operand(kRhs, batch, slice, depth_, column_);
}

Index Matrices::result_row(Index batch, Index row) const {
  return (batch_offsets_[kResult](batch) + row * row_.strides[kResult]) / columns;
}

}  // namespace xdnn::cpu
