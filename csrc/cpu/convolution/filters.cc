#include "cpu/convolution/filters.h"

namespace xdnn::cpu {

Filters::Filters(const Convolution& problem)
    : fan_in(problem.pass == Pass::kData ? problem.features : problem.channels),
      fan_out(problem.pass == Pass::kData ? problem.channels : problem.features),
      images(problem.batch),
      problem_(problem) {
  int axis = problem.outer_rank;
  for (; axis > 0 && problem.rhs.shape[axis - 1] == 1; --axis)
    images *= problem.result.shape[axis - 1];
  sets = problem.result.elements() / problem.result.elements(axis);
  offsets_ = IndexMap(problem.result.shape, axis, problem.rhs);
  zero_offsets_ = IndexMap(problem.result.shape, axis, problem.rhs.zero_point);
}

Matrix Filters::matrix(Index set, Index tap, Index group) const {
  const Array &w = problem_.rhs, &zero = problem_.rhs.zero_point;
  const Index features = w.shape.back();
  Matrix all = {w.data,
                w.type,
                features,
                1,
                reinterpret_cast<const std::int32_t*>(zero.data),
                zero.stride(w.rank() - 2),
                zero.stride(w.rank() - 1)};
  all.data += (offsets_(set) + tap * problem_.channels * features) * size_of(w.type);
  if (all.zero) all.zero += zero_offsets_(set);
  const Matrix of_group = all.at(0, group * problem_.features);
  return problem_.pass == Pass::kData ? of_group.transposed() : of_group;
}

}  // namespace xdnn::cpu
