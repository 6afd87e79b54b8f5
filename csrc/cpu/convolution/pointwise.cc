#include "cpu/convolution/pointwise.h"

#include <algorithm>

namespace xdnn::cpu {

std::optional<Matmul> as_matmul(const Convolution& problem) {
  const auto is_pointwise = [](const SpatialAxis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0 && axis.input == axis.output;
  };
  const auto has_one_zero = [](const Factor& factor) { return factor.zero_point.elements() == 1; };
  if (problem.groups > 1 || problem.outer_rank > 0 || !has_one_zero(problem.lhs) ||
      !has_one_zero(problem.rhs) || !std::ranges::all_of(problem.axes, is_pointwise))
    return std::nullopt;
  constexpr int kAbsent = MatmulAxis::kAbsent;
  const int last = problem.result.rank() - 1;
  Matmul product = {problem, {}};
  MatmulAxes& axes = product.axes;
  if (problem.pass == Pass::kWeights) {
    for (int i = 0; i < last - 1; ++i) axes.push_back({1, kAbsent, kAbsent, i});
    axes.push_back({problem.channels, last, kAbsent, last - 1});
    axes.push_back({problem.features, kAbsent, last, last});
    for (int i = 0; i < last; ++i) axes.push_back({problem.lhs.shape[i], i, i, kAbsent});
    return product;
  }
  const bool forward = problem.pass == Pass::kForward;
  for (int i = 0; i < last; ++i) axes.push_back({problem.result.shape[i], i, kAbsent, i});
  axes.push_back({problem.result.shape[last], kAbsent, forward ? last : last - 1, last});
  axes.push_back({problem.lhs.shape[last], last, forward ? last - 1 : last, kAbsent});
  return product;
}

}  // namespace xdnn::cpu
