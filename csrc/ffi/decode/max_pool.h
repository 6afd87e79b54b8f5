// The target of a max-pool:  x -> y. "window", "stride" and "padding" have the height and the
// width.
#pragma once

#include "common/problems/max_pool.h"
#include "ffi/decode/problem.h"

namespace xdnn {

struct MaxPooling {
  static constexpr char kName[] = "max_pool";

  static MaxPool decode(Call& call) {
    Problem plain;
    decode_problem(plain, call, 1);
    require(plain.steps.empty() && call.results.size() == 1, "a max-pool takes no steps");
    MaxPool problem = {std::move(call.operands[0]), std::move(plain.result), {}, {}};
    const Array &x = problem.x, &y = problem.result;
    require((x.type == DType::kF32 || x.type == DType::kBF16 || x.type == DType::kU8) &&
                y.type == x.type,
            "x and the result must both be float32, bfloat16 or uint8");
    require(x.rank() >= 3 && y.rank() == x.rank(), "x and the result need one rank, of 3 or more");
    const int first = x.rank() - 3;
    require(std::equal(x.shape.begin(), x.shape.begin() + first, y.shape.begin()) &&
                x.shape.back() == y.shape.back(),
            "x and the result may differ only in the two axes before their last");
    const auto window = call.attribute<Integers>("window");
    const auto stride = call.attribute<Integers>("stride");
    const auto padding = call.attribute<Integers>("padding");
    require(window.size() == 2 && stride.size() == 2 && padding.size() == 2,
            "window, stride and padding must have two entries");
    const auto axis = [&](int i) {
      constexpr Index kLimit = Index{1} << 40;  // Keeps every position far from overflow.
      const Index input = x.shape[first + i], output = y.shape[first + i];
      require(window[i] >= 1 && window[i] <= kLimit && stride[i] >= 1 &&
                  stride[i] <= kLimit / larger(output, 1),
              "window and stride must be at least 1, and not reach beyond position 2^40");
      require(input > 0 && padding[i] >= 0 && padding[i] < window[i] &&
                  (output - 1) * stride[i] - padding[i] < input,
              "every window must overlap x");
      return MaxPool::Axis{input, output, window[i], stride[i], padding[i]};
    };
    problem.height = axis(0), problem.width = axis(1);
    return problem;
  }
};

}  // namespace xdnn
