// Sums of an array, or of the product of two, along neighbouring axes.
#pragma once

#include "common/problems/problem.h"

namespace xdnn {

// The sum of x * y along `axes` axes from `first_axis` on, over `divisor`. The result has x's shape
// without those axes, and no steps. y has x's shape and type, and counts as 1 if it has no data.
struct ColumnSums : Problem {
  Array x, y;
  int first_axis = 0, axes = 1;
  Index divisor = 1;
};

}  // namespace xdnn
