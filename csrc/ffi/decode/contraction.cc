#include "ffi/decode/contraction.h"

#include <utility>

namespace xdnn {
namespace {

Factor decode_factor(Array& values, Array* zero_point) {
  Factor factor = {std::move(values), {}};
  require(is_float(factor.type) || is_byte(factor.type),
          "the factors must be floats or 8-bit integers");
  if (!zero_point) return factor;
  require(zero_point->type == DType::kI32 && broadcasts(*zero_point, factor, factor.rank()),
          "a zero point must be int32, have its factor's rank and broadcast to it");
  // The kernels may read a zero point even for a sum without terms, so an empty one is left out.
  if (is_byte(factor.type) && zero_point->elements() > 0)
    factor.zero_point = std::move(*zero_point);
  return factor;
}

}  // namespace

void decode_contraction(Contraction& problem, Call& call) {
  const bool zero_points = call.attribute<bool>("zero_points");
  decode_problem(problem, call, zero_points ? 4 : 2);
  problem.lhs = decode_factor(call.operands[0], zero_points ? &call.operands[2] : nullptr);
  problem.rhs = decode_factor(call.operands[1], zero_points ? &call.operands[3] : nullptr);
  problem.highest_precision = call.attribute<bool>("highest_precision");
}

void require_constant_zero_point(const Factor& factor, int axis) {
  require(factor.zero_point.stride(axis) == 0, "a zero point must be constant over each sum");
}

}  // namespace xdnn
