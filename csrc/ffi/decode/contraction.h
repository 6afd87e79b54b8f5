// What the decoders of convolutions and matmuls share.
#pragma once

#include "common/problems/contraction.h"
#include "ffi/decode/problem.h"

namespace xdnn {

// The operands start with lhs and rhs. If "zero_points" is set, a zero point for each follows.
void decode_contraction(Contraction& problem, Call& call);

// For an axis of the factor that is summed over.
void require_constant_zero_point(const Factor& factor, int axis);

}  // namespace xdnn
