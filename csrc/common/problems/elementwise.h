// A chain of steps alone.
#pragma once

#include "common/problems/problem.h"

namespace xdnn {

// result = steps(x), computed in f32. x has the result's shape, and is f32, bf16 or f16.
struct Elementwise : Problem {
  Array x;
};

}  // namespace xdnn
