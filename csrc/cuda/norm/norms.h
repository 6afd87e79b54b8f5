// The tuned kernels of the norms. They take float arrays whose rows are whole vectors, and no step
// but a backward pass's sum with a whole array.
#pragma once

#include "common/problems/channel_norm.h"
#include "common/problems/norm.h"
#include "cuda/kernels.h"

namespace xdnn::cuda {

// Empty if they cannot take the problem.
Launch plan_norm(const ChannelNorm& problem);
Launch plan_norm(const Norm& problem);

}  // namespace xdnn::cuda
