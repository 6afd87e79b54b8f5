// A convolution, or one of its two gradients.
#pragma once

#include <array>

#include "common/problems/contraction.h"

namespace xdnn {

inline constexpr int kSpatialAxes = 3;

// Output position p reads, with tap t, input position p * stride + t * dilation - padding.
struct SpatialAxis {
  Index input = 1, kernel = 1, output = 1;
  Index stride = 1, dilation = 1, padding = 0;
};

enum class Pass {
  kForward,  // (x, w) -> y
  kData,     // (y, w) -> x
  kWeights,  // (x, y) -> w
};

// x is [outer..., batch, input..., groups * channels], y is [outer..., batch, output..., groups *
// features], and w is [outer..., kernel..., channels, groups * features]. Operands broadcast along
// the outer axes.
struct Convolution : Contraction {
  Pass pass = Pass::kForward;
  int outer_rank = 0;
  Index batch = 1, groups = 1;
  Index channels = 1, features = 1;  // Per group.
  // A problem with fewer spatial axes is padded at the front with axes of size 1.
  std::array<SpatialAxis, kSpatialAxes> axes;
  // Allows algorithms in which an output's rounding depends on more than the values in its window.
  bool fast_math = false;
};

}  // namespace xdnn
