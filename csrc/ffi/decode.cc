#include "ffi/decode.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

namespace xdnn {
namespace {

void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

bool broadcasts(const Array& array, const Array& to, int axes) {
  if (array.rank() != to.rank()) return false;
  for (int axis = 0; axis < axes; ++axis) {
    if (array.shape[axis] != 1 && array.shape[axis] != to.shape[axis]) return false;
  }
  return true;
}

bool is_factor_type(DType type) { return is_float(type) || is_byte(type); }
bool is_stored_type(DType type) { return is_factor_type(type) || type == DType::kI32; }

// XLA bounds the sizes of an array that has elements, but not the others of an empty one.
void require_countable(const Array& array) {
  double count = 1;
  for (const Index size : array.shape) count *= double(larger(size, 1));
  require(count <= 0x1p56, "the product of an array's sizes, zeros aside, must not pass 2^56");
}

struct Signature {
  Op op;
  std::size_t operands;
};

Signature signature(std::string_view name) {
#define XDNN_MATCH(op, op_name, operands) \
  if (name == op_name) return {Op::op, operands};
  XDNN_OPS(XDNN_MATCH)
#undef XDNN_MATCH
  if (name == "dropout") return {Op::kDropout, kDropoutOperands};
  throw std::invalid_argument("unknown step '" + std::string(name) + "'");
}

Step decode_step(std::string_view name, std::span<Array>& operands, Integers& index_strides,
                 const Array& result) {
  constexpr std::string_view kQuantized = ":quantized";
  Step step;
  step.quantized = name.ends_with(kQuantized);
  auto [op, count] =
      signature(name.substr(0, name.size() - (step.quantized ? kQuantized.size() : 0)));
  step.op = op;
  require(!step.quantized || (count > 0 && op != Op::kDropout),
          "this step takes no quantized operand");
  count += step.quantized ? 2 : 0;
  require(operands.size() >= count, "the steps need more operands");
  for (Array& operand : operands.first(count)) {
    const bool word = op == Op::kDropout && !step.operands.empty();
    require(word ? operand.type == DType::kU32 : is_stored_type(operand.type),
            "a step's operand has an unsupported type");
    require(broadcasts(operand, result, result.rank()),
            "a step's operand must have the result's rank and broadcast to it");
    step.operands.push_back(std::move(operand));
  }
  operands = operands.subspan(count);
  if (op == Op::kDropout) {
    require(index_strides.size() >= result.shape.size(), "index_strides is too short");
    step.index_strides.assign(index_strides.begin(), index_strides.begin() + result.rank());
    index_strides = index_strides.subspan(result.rank());
    double reach = 0;
    for (int axis = 0; axis < result.rank(); ++axis)
      reach += std::abs(double(step.index_strides[axis])) * double(result.shape[axis]);
    require(reach <= 0x1p62, "index_strides must not reach beyond index 2^62");
  }
  return step;
}

void decode_contraction(Contraction& problem, Call& call) {
  const std::size_t factors = call.zero_points ? 4 : 2;
  require(call.operands.size() >= factors, "operands are missing");
  require(call.results.size() == 1 || call.results.size() == 2, "there must be one or two results");
  std::ranges::for_each(call.operands, require_countable);
  std::ranges::for_each(call.results, require_countable);
  problem.lhs = std::move(call.operands[0]);
  problem.rhs = std::move(call.operands[1]);
  problem.result = std::move(call.results[0]);
  problem.highest_precision = call.highest_precision;
  require(is_factor_type(problem.lhs.type) && is_factor_type(problem.rhs.type),
          "the factors must be floats or 8-bit integers");
  require(is_stored_type(problem.result.type), "the result has an unsupported type");
  if (call.results.size() == 2) {
    problem.accumulator = std::move(call.results[1]);
    require(problem.accumulator.shape == problem.result.shape &&
                is_float(problem.accumulator.type) && is_float(problem.result.type),
            "an accumulator needs a float result of the same shape, and must be float itself");
  }
  for (std::size_t i = 2; i < factors; ++i) {
    const Array& factor = i == 2 ? problem.lhs : problem.rhs;
    Array& zero = call.operands[i];
    require(zero.type == DType::kI32 && broadcasts(zero, factor, factor.rank()),
            "a zero point must be int32, have its factor's rank and broadcast to it");
    // The kernels may read a zero point even for a sum without terms, so an empty one is left out.
    if (is_byte(factor.type) && zero.elements() > 0)
      (i == 2 ? problem.lhs_zero : problem.rhs_zero) = std::move(zero);
  }
  std::span<Array> rest = std::span(call.operands).subspan(factors);
  for (std::string_view names = call.steps; !names.empty();) {
    const std::size_t length = std::min(names.find(','), names.size());
    problem.steps.push_back(
        decode_step(names.substr(0, length), rest, call.index_strides, problem.result));
    names.remove_prefix(std::min(length + 1, names.size()));
  }
  require(rest.empty() && call.index_strides.empty(),
          "there are more operands than the steps take");
}

void require_constant(const Array& zero, int axis) {
  require(zero.stride(axis) == 0, "a zero point must be constant over each sum");
}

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

int position(Integers labels, std::int64_t label) {
  require(std::count(labels.begin(), labels.end(), label) <= 1, "an array repeats a label");
  const auto found = std::find(labels.begin(), labels.end(), label);
  return found == labels.end() ? MatmulAxis::kAbsent : int(found - labels.begin());
}

}  // namespace

Convolution decode_convolution(Pass pass, Call call, Integers stride, Integers dilation,
                               Integers padding, Index groups) {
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
    require_constant(problem.lhs_zero, outer + 1 + i);
    require_constant(problem.rhs_zero, outer + i);
  }
  if (pass == Pass::kForward) require_constant(problem.rhs_zero, rank - 2);
  require(pass != Pass::kWeights || (problem.steps.empty() && !problem.accumulator.data &&
                                     is_float(x.type) && is_float(y.type)),
          "the weight gradient takes float factors and no steps");
  return problem;
}

Matmul decode_matmul(Call call, Integers lhs_labels, Integers rhs_labels, Integers result_labels) {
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
    if (summed)
      require_constant(problem.lhs_zero, axis.lhs), require_constant(problem.rhs_zero, axis.rhs);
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
