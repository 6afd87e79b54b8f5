// What a backend is asked to compute. The FFI layer builds and checks these.
#pragma once

#include <array>
#include <vector>

#include "common/post_ops.h"
#include "common/types.h"

namespace xdnn {

// A dense row-major array.
struct Array {
  Byte* data = nullptr;
  DType type = DType::kF32;
  std::vector<Index> shape;

  int rank() const { return static_cast<int>(shape.size()); }

  // The product of the sizes from `axis` on.
  Index elements(int axis = 0) const {
    Index count = 1;
    for (; axis < rank(); ++axis) count *= shape[axis];
    return count;
  }

  Index bytes() const { return elements() * size_of(type); }

  // In elements. 0 along an axis of size 1, so that it broadcasts, and for an absent array.
  Index stride(int axis) const {
    return axis >= rank() || shape[axis] == 1 ? 0 : elements(axis + 1);
  }
};

struct Step {
  Op op;
  // The first operand is given as three: values, scale and zero point.
  bool quantized = false;
  // Each has the result's rank, and broadcasts to it.
  std::vector<Array> operands;
  // For dropout: what each of the result's axes adds to an element's index.
  std::vector<Index> index_strides;
};

// result = steps(sum((lhs - lhs_zero) * (rhs - rhs_zero)))
struct Contraction {
  Array lhs, rhs;
  // int32, of their operand's rank, constant over each sum. Without data, they are 0.
  Array lhs_zero, rhs_zero;
  std::vector<Step> steps;
  Array result;
  // With data: receives the sums as they were before the steps.
  Array accumulator;
  // Forbids all that trades accuracy for speed, even what XLA does by default, such as TF32.
  bool highest_precision = false;
};

inline constexpr int kSpatialAxes = 3;

// Output position p and tap t meet input position p * stride + t * dilation - padding.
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
  // A problem with fewer axes has trivial ones first.
  std::array<SpatialAxis, kSpatialAxes> axes;
  // Allows algorithms in which an output's rounding depends on more than the values in its window.
  bool fast_math = false;
};

// Where one labelled axis lies in each array, or kAbsent. The result lacks the summed ones.
struct MatmulAxis {
  static constexpr int kAbsent = -1;
  Index size = 1;
  int lhs = kAbsent, rhs = kAbsent, result = kAbsent;
};

struct Matmul : Contraction {
  // The result's axes in order, then the summed ones.
  std::vector<MatmulAxis> axes;
};

}  // namespace xdnn
