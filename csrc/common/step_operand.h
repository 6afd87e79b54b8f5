// How a kernel finds the value of a step's operand for one element of the result.
//
// The result is seen as a matrix, whose row index runs over several of its axes.
#pragma once

#include "common/array.h"

namespace xdnn {

// One or more neighbouring axes of the result. A row's position on them is `row / divisor % size`.
struct RowAxis {
  // A size of 0 marks the outermost axis, whose position needs no `% size`.
  Index divisor, size, stride;

  XDNN_INLINE Index offset(Index row) const {
    const Index position = divisor == 1 ? row : row / divisor;
    return (size ? position % size : position) * stride;
  }
};

using RowAxes = SmallVector<RowAxis, 2>;

// For rows that run over the axes [first, end) of `shape`, and an operand with `stride(axis)`.
// Broadcast axes are left out and contiguous ones are merged. The innermost comes first.
template <class Stride>
RowAxes row_axes(const Dimensions& shape, int first, int end, Stride stride) {
  RowAxes axes;
  Index divisor = 1;
  for (int axis = end - 1; axis >= first; divisor *= shape[axis--]) {
    if (shape[axis] == 1 || stride(axis) == 0) continue;
    RowAxis* inner = axes.empty() ? nullptr : &axes.back();
    if (inner && inner->divisor * inner->size == divisor &&
        inner->stride * inner->size == stride(axis)) {
      inner->size *= shape[axis];
    } else {
      axes.push_back({divisor, shape[axis], stride(axis)});
    }
  }
  if (!axes.empty() && axes.back().divisor * axes.back().size == divisor) axes.back().size = 0;
  return axes;
}

// Strides and offsets are in elements.
struct StepOperand {
  const Byte* data;
  const RowAxis* axes;
  Index column_stride;
  int axis_count;
  DType type;

  XDNN_INLINE Index row_offset(Index row) const {
    Index offset = 0;
    for (const RowAxis* axis = axes; axis != axes + axis_count; ++axis) offset += axis->offset(row);
    return offset;
  }
};

}  // namespace xdnn
