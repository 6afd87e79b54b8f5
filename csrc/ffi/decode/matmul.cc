#include "ffi/decode/matmul.h"

#include <algorithm>

#include "ffi/decode/contraction.h"

namespace xdnn {
namespace {

int position(Integers labels, std::int64_t label) {
  require(std::count(labels.begin(), labels.end(), label) <= 1, "an array repeats a label");
  const auto found = std::find(labels.begin(), labels.end(), label);
  return found == labels.end() ? MatmulAxis::kAbsent : int(found - labels.begin());
}

}  // namespace

Matmul MatrixProduct::decode(Call& call) {
  const auto lhs_labels = call.attribute<Integers>("lhs_labels");
  const auto rhs_labels = call.attribute<Integers>("rhs_labels");
  const auto result_labels = call.attribute<Integers>("result_labels");
  Matmul problem;
  decode_contraction(problem, call);
  require(lhs_labels.size() == problem.lhs.shape.size() &&
              rhs_labels.size() == problem.rhs.shape.size() &&
              result_labels.size() == problem.result.shape.size(),
          "each array must have one label for each axis");
  const auto add_axis = [&](std::int64_t label, Index size) {
    const MatmulAxis axis = {size, position(lhs_labels, label), position(rhs_labels, label),
                             position(result_labels, label)};
    const bool in_lhs = axis.lhs != MatmulAxis::kAbsent, in_rhs = axis.rhs != MatmulAxis::kAbsent;
    const bool summed = axis.result == MatmulAxis::kAbsent;
    require(summed ? in_lhs && in_rhs : in_lhs || in_rhs,
            "each label must be in at least two arrays");
    require((!in_lhs || problem.lhs.shape[axis.lhs] == size) &&
                (!in_rhs || problem.rhs.shape[axis.rhs] == size),
            "axes with one label must have one size");
    if (summed) {
      require_constant_zero_point(problem.lhs, axis.lhs);
      require_constant_zero_point(problem.rhs, axis.rhs);
    }
    problem.axes.push_back(axis);
  };
  for (int i = 0; i < problem.result.rank(); ++i)
    add_axis(result_labels[i], problem.result.shape[i]);
  for (int i = 0; i < problem.lhs.rank(); ++i) {
    if (position(result_labels, lhs_labels[i]) == MatmulAxis::kAbsent)
      add_axis(lhs_labels[i], problem.lhs.shape[i]);
  }
  const auto in_rhs = [](const MatmulAxis& axis) { return axis.rhs != MatmulAxis::kAbsent; };
  require(std::count_if(problem.axes.begin(), problem.axes.end(), in_rhs) == problem.rhs.rank(),
          "each label must be in at least two arrays");
  return problem;
}

}  // namespace xdnn
