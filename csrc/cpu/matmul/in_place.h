// A matmul with so few rows that packing B would not pay. It runs on the matrix-vector kernels.
#pragma once

#include "cpu/gemm/output.h"
#include "cpu/matmul/matmul_plan.h"

namespace xdnn::cpu {

void multiply_in_place(const MatmulPlan& plan, const Output& output, const Threads& threads);

}  // namespace xdnn::cpu
