// The depthwise layers that the sliding kernels are compiled for.
#pragma once

#include "cuda/sliding/input_norm.h"
#include "cuda/sliding/passes.h"

namespace xdnn::cuda {

// What `plan(shape)` gives for the problem's `SlidingShape`, if there is one.
template <class Plan>
Launch with_channel_shape(const Convolution& problem, Plan plan) {
  const DType type = problem.lhs.type;
  Launch launch;
  if (problem.channels != 1 || problem.groups * size_of(type) < kVectorBytes) return launch;
  const auto offer = [&]<class Shape>(Shape shape) {
    if (!launch && Shape::fits(problem)) launch = plan(shape);
  };
  with_float(type, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      offer(SlidingShape<T, 3, 1, 2, 7, 4>{}), offer(SlidingShape<T, 3, 2, 2, 4, 4>{});
      offer(SlidingShape<T, 5, 1, 2, 7, 3>{}), offer(SlidingShape<T, 5, 2, 2, 4, 3>{});
    }
    offer(SlidingShape<T, 3, 1, 1, 7, 5>{}), offer(SlidingShape<T, 3, 2, 1, 4, 5>{});
    offer(SlidingShape<T, 5, 1, 1, 7, 4>{}), offer(SlidingShape<T, 5, 2, 1, 4, 4>{});
    offer(SlidingShape<T, 7, 1, 1, 7, 3>{});
  });
  return launch;
}

// What `plan(shape, norm)` gives, if there are a `SlidingShape` and an `InputNorm` for the problem.
// A larger filter has no instructions to spare.
template <class Plan>
Launch with_shape_and_norm(const NormalizedConvolution& problem, Plan plan) {
  return with_channel_shape(problem, [&]<class Shape>(Shape shape) -> Launch {
    if constexpr (Shape::kChannels == 2 && Shape::kTaps == 3) {
      if (const auto norm = InputNorm<typename Shape::T>::of(problem.norm))
        return plan(shape, *norm);
    }
    return {};
  });
}

}  // namespace xdnn::cuda
