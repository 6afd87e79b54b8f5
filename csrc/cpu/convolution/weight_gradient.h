// The pass of a convolution that has loops of its own.
#pragma once

#include <string>

#include "common/problems/convolution.h"
#include "cpu/runtime/threads.h"

namespace xdnn::cpu {

void weight_gradient(const Convolution& problem, const Threads& threads);
std::string weight_gradient_kernel(const Convolution& problem);

}  // namespace xdnn::cpu
