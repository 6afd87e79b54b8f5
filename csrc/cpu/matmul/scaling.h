// The product of a float array and one number, which is how a normalization arrives: all its work
// is in the steps.
#pragma once

#include "common/problems/matmul.h"
#include "cpu/runtime/threads.h"

namespace xdnn::cpu {

bool only_scales(const Matmul& problem);
void scale(const Matmul& problem, const Threads& threads);

}  // namespace xdnn::cpu
