// The CPU backend. Problems must be checked already, and have a result that is not empty.
#pragma once

#include <string>

#include "common/problem.h"
#include "cpu/runtime/threads.h"

namespace xdnn::cpu {

// The forward pass and the data gradient.
void convolve(const Convolution& problem, const Threads& threads);
void weight_gradient(const Convolution& problem, const Threads& threads);
void matmul(const Matmul& problem, const Threads& threads);

// The kernel that each would run, for people to read. These need no data.
std::string convolve_kernel(const Convolution& problem);
std::string weight_gradient_kernel(const Convolution& problem);
std::string matmul_kernel(const Matmul& problem);

}  // namespace xdnn::cpu
