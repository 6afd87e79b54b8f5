// A product of arrays with labelled axes, as in einsum.
#pragma once

#include "common/problems/contraction.h"

namespace xdnn {

// Where one labelled axis lies in each array, or kAbsent. The result lacks the summed ones.
struct MatmulAxis {
  static constexpr int kAbsent = -1;
  Index size = 1;
  int lhs = kAbsent, rhs = kAbsent, result = kAbsent;
};

using MatmulAxes = SmallVector<MatmulAxis, 6>;

struct Matmul : Contraction {
  // The result's axes in order, then the summed ones.
  MatmulAxes axes;
};

}  // namespace xdnn
