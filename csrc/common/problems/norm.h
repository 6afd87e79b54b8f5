// Layer norm and RMS norm, forward or backward.
#pragma once

#include "common/problems/problem.h"

namespace xdnn {

// A row is all of x's last `axes` axes at one position on the others. With each row's mean and
// variance, and r = 1 / (sqrt(variance + epsilon) + epsilon_outside),
//   forward:  result = steps((x - mean) * r * scale + bias)
//   backward:  result = steps(dx), for the cotangent dy of the forward values before their steps.
// The result has x's shape. The operands are f32, bf16 or f16.
struct Norm : Problem {
  bool centred = true;  // Layer norm. In RMS norm the mean counts as 0.
  bool backward = false;
  int axes = 1;
  float epsilon = 0, epsilon_outside = 0;
  Array x;
  // Has x's rank, x's sizes on the last `axes` axes, and size 1 or x's size on each other axis.
  Array scale;

  // Forward. The bias has the scale's shape. If the residual has data, x + residual is rounded to
  // x's type and takes x's place, and `sum` receives it if that has data. Both are like x.
  Array bias, residual, sum;

  // Backward. dy has x's shape. The other two are f32 and have the scale's shape.
  Array dy, dscale, dbias;

  int first_axis() const { return x.rank() - axes; }
};

}  // namespace xdnn
