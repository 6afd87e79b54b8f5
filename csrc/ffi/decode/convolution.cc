#include "ffi/decode/convolution.h"

#include "ffi/decode/contraction.h"

namespace xdnn {
namespace {

SpatialAxis decode_axis(SpatialAxis axis) {
  // Keeps every position, and its product with an array's stride, far from overflow.
  constexpr Index kLimit = Index{1} << 40;
  require(axis.kernel >= 1, "the kernel must have at least one tap on each axis");
  require(axis.stride >= 1 && axis.dilation >= 1, "stride and dilation must be at least 1");
  require(axis.stride <= kLimit / larger(axis.output, 1) && axis.dilation <= kLimit / axis.kernel &&
              -kLimit <= axis.padding && axis.padding <= kLimit,
          "stride, dilation and padding must not reach beyond position 2^40");
  return axis;
}

}  // namespace

Convolution decode_convolution(Pass pass, Call& call) {
  const auto stride = call.attribute<Integers>("stride");
  const auto dilation = call.attribute<Integers>("dilation");
  const auto padding = call.attribute<Integers>("padding");
  const auto groups = call.attribute<std::int64_t>("groups");
  Convolution problem;
  decode_contraction(problem, call);
  const int spatial = int(stride.size()), rank = problem.result.rank(), outer = rank - spatial - 2;
  require(spatial <= kSpatialAxes && dilation.size() == stride.size() &&
              padding.size() == stride.size(),
          "stride, dilation and padding must have one length, of at most 3");
  require(outer >= 0 && broadcasts(problem.lhs, problem.result, outer) &&
              broadcasts(problem.rhs, problem.result, outer),
          "the factors must have the result's rank, and broadcast along its outer axes");
  const Array& x = pass == Pass::kData ? problem.result : problem.lhs;
  const Array& w = pass == Pass::kWeights ? problem.result : problem.rhs;
  const Array& y = pass == Pass::kForward ? problem.result
                   : pass == Pass::kData  ? problem.lhs
                                          : problem.rhs;
  require(groups >= 1 && x.shape.back() % groups == 0 && y.shape.back() % groups == 0,
          "groups must divide the channels");
  problem.pass = pass;
  problem.fast_math = call.attribute_or("fast_math", false);
  problem.outer_rank = outer;
  problem.batch = x.shape[outer];
  problem.groups = groups;
  problem.channels = x.shape.back() / groups;
  problem.features = y.shape.back() / groups;
  require(y.shape[outer] == problem.batch, "x and y must have the same batch size");
  require(w.shape[rank - 2] == problem.channels && w.shape.back() == y.shape.back(),
          "the weights do not match the channels");
  for (int i = 0; i < spatial; ++i) {
    problem.axes[kSpatialAxes - spatial + i] =
        decode_axis({x.shape[outer + 1 + i], w.shape[outer + i], y.shape[outer + 1 + i], stride[i],
                     dilation[i], padding[i]});
    require_constant_zero_point(problem.lhs, outer + 1 + i);
    require_constant_zero_point(problem.rhs, outer + i);
  }
  if (pass == Pass::kForward) require_constant_zero_point(problem.rhs, rank - 2);
  require(pass != Pass::kWeights || (problem.steps.empty() && !problem.accumulator.data &&
                                     is_float(x.type) && is_float(y.type)),
          "the weight gradient takes float factors and no steps");
  return problem;
}

}  // namespace xdnn
