// The tuned kernels. Each takes a convolution whose factors have one float type, with no outer
// axes and no empty array, that `OutputTiling` can hold.
#pragma once

#include <functional>

#include "common/problems/normalized_input.h"
#include "gpu/device/numbers.h"

namespace xdnn::cuda {

// Enqueues the kernels for a problem, which must outlive this function. The functions below return
// an empty one if their kernel cannot take the problem.
using Launch = std::function<void(gpu::Stream&)>;

// One channel for each group and a small square filter, in registers.
Launch plan_sliding_channels(const Convolution& problem);
Launch plan_sliding_channels_gradient(const Convolution& problem);

// The same for 3x3 in 16 bits, with a batch norm of x.
Launch plan_normalized_channels(const NormalizedConvolution& problem);
Launch plan_normalized_channels_gradient(const NormalizedConvolution& problem);

// Groups of 4, 8, 16 or 32 channels and a 3x3 filter, in registers and on tensor cores.
Launch plan_sliding_groups(const Convolution& problem);
Launch plan_sliding_groups_gradient(const Convolution& problem);

// One channel for each group, in f32 arithmetic.
Launch plan_depthwise(const Convolution& problem);
Launch plan_depthwise_gradient(const Convolution& problem);

// One channel for each group and many taps, on tensor cores.
Launch plan_toeplitz(const Convolution& problem);
Launch plan_toeplitz_gradient(const Convolution& problem);

// Few channels on either side of each group, on tensor cores.
Launch plan_narrow(const Convolution& problem);
Launch plan_narrow_gradient(const Convolution& problem);

// Calls `visit` with a value of the C++ type that stores a float type.
template <class Visit>
void with_float(DType type, Visit visit) {
  if (type == DType::kBF16) return visit(gpu::BFloat16{});
  if (type == DType::kF16) return visit(gpu::Float16{});
  visit(float{});
}

}  // namespace xdnn::cuda
