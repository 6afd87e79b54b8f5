// The target of a chain of steps alone.
#pragma once

#include "common/problems/elementwise.h"
#include "ffi/decode/problem.h"

namespace xdnn {

struct ElementwiseSteps {
  static constexpr char kName[] = "elementwise";

  static Elementwise decode(Call& call) {
    Elementwise problem;
    decode_problem(problem, call, 1);
    problem.x = std::move(call.operands[0]);
    require(is_float(problem.x.type) && problem.x.type != DType::kF64,
            "x must be float32, bfloat16 or float16");
    require(problem.x.shape == problem.result.shape, "x must have the result's shape");
    return problem;
  }
};

}  // namespace xdnn
