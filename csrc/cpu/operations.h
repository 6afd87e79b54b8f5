// The CPU backend. Problems must be checked already, and have some result that is not empty.
#pragma once

#include <string>

#include "common/problems/convolution.h"
#include "common/problems/elementwise.h"
#include "common/problems/matmul.h"
#include "common/problems/norm.h"
#include "cpu/runtime/threads.h"

namespace xdnn::cpu {

// Each operation has `run`, and `kernel_name`, which says for people what `run` would choose and
// reads no array.

void run(const Convolution& problem, const Threads& threads);
std::string kernel_name(const Convolution& problem);

void run(const Elementwise& problem, const Threads& threads);
std::string kernel_name(const Elementwise& problem);

void run(const Matmul& problem, const Threads& threads);
std::string kernel_name(const Matmul& problem);

void run(const Norm& problem, const Threads& threads);
std::string kernel_name(const Norm& problem);

}  // namespace xdnn::cpu
