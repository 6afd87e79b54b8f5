// The target of sums along neighbouring axes:  x, [y] -> sums, as the attribute "product" says.
#pragma once

#include "common/problems/column_sums.h"
#include "ffi/decode/problem.h"

namespace xdnn {

struct SumsOfColumns {
  static constexpr char kName[] = "column_sums";

  static ColumnSums decode(Call& call) {
    const bool product = call.attribute<bool>("product");
    ColumnSums problem;
    decode_problem(problem, call, 1 + product);
    require(problem.steps.empty() && call.results.size() == 1, "column sums take no steps");
    const Array& x = problem.x = std::move(call.operands[0]);
    require(is_float(x.type) && x.type != DType::kF64, "x must be float32, bfloat16 or float16");
    if (product) {
      problem.y = std::move(call.operands[1]);
      require(problem.y.type == x.type && problem.y.shape == x.shape, "y must be like x");
    }
    const auto first = call.attribute<std::int64_t>("first_axis");
    const auto axes = call.attribute<std::int64_t>("axes");
    require(first >= 0 && first < x.rank() && axes >= 1 && axes <= x.rank() - first,
            "the summed axes must be axes of x");
    problem.first_axis = int(first), problem.axes = int(axes);
    problem.divisor = call.attribute_or<std::int64_t>("divisor", 1);
    require(problem.divisor >= 1, "divisor must be at least 1");
    auto kept = x.shape;
    kept.erase(kept.begin() + first, kept.begin() + first + axes);
    require(problem.result.shape == kept, "the result must have the other axes of x");
    return problem;
  }
};

}  // namespace xdnn
