#include "ffi/decode/channel_norm.h"

#include "ffi/decode/norm.h"
#include "ffi/decode/problem.h"

namespace xdnn {
namespace {

NormActivation::Kind activation_kind(std::string_view name) {
  if (name.empty()) return NormActivation::kNone;
  if (name == "clip") return NormActivation::kClip;
#define XDNN_MATCH(kind, kind_name) \
  if (name == kind_name) return NormActivation::kind;
  XDNN_NORM_ACTIVATIONS(XDNN_MATCH)
#undef XDNN_MATCH
  throw std::invalid_argument("a norm has no activation '" + std::string(name) + "'");
}

// An f32 array [*examples, size].
Array take_per_example(const ChannelNorm& problem, Array& array, Index size) {
  Dimensions shape(problem.x.shape.begin(), problem.x.shape.begin() + problem.example_axes);
  shape.push_back(size);
  require(array.type == DType::kF32 && array.shape == shape,
          "the statistics and the parameters' gradients must be float32, with the example axes of "
          "x and an axis of groups or channels");
  return std::move(array);
}

void take_statistics(const ChannelNorm& problem, std::span<Array> arrays,
                     std::initializer_list<Array*> targets) {
  auto array = arrays.begin();
  for (Array* target : targets)
    *target = take_per_example(problem, *array++, problem.channels() / problem.group_size);
}

// The forward pass's operands and attributes, once the result is decoded.
void decode_inputs(ChannelNorm& problem, Call& call, bool residual) {
  problem.x = take_floats(call.operands[0], problem.result);
  if (residual) problem.residual = take_floats(call.operands[3], problem.result);
  const auto example_axes = call.attribute<std::int64_t>("example_axes");
  require(example_axes >= 0 && example_axes < problem.x.rank(),
          "example_axes must be at least 0, and below the rank of x");
  problem.example_axes = int(example_axes);
  problem.group_size = call.attribute<std::int64_t>("group_size");
  require(problem.group_size >= 1 && problem.channels() % problem.group_size == 0,
          "group_size must divide the channels");
  problem.epsilon = call.attribute<float>("epsilon");
  problem.epsilon_outside = call.attribute<float>("epsilon_outside");
  problem.activation = {activation_kind(call.attribute<std::string_view>("activation")),
                        call.attribute<float>("alpha"), call.attribute<float>("beta"),
                        call.attribute<float>("slope_at_alpha"),
                        call.attribute<float>("slope_at_beta")};

  const Array& scale = problem.scale = std::move(call.operands[1]);
  const Array& bias = problem.bias = std::move(call.operands[2]);
  bool fits = scale.rank() == example_axes + 1 && scale.shape.back() == problem.channels();
  for (int axis = 0; fits && axis < example_axes; ++axis)
    fits = scale.shape[axis] == 1 || scale.shape[axis] == problem.x.shape[axis];
  require(fits && bias.shape == scale.shape && scale.type == DType::kF32 && bias.type == scale.type,
          "scale and bias must be float32 and have one shape: the example axes of x or 1s, and its "
          "channels");
}

}  // namespace

ChannelNorm BatchNorm::decode(Call& call) {
  const bool residual = call.attribute<bool>("residual");
  ChannelNorm problem;
  decode_problem(problem, call, 3 + residual, 4);
  decode_inputs(problem, call, residual);
  take_statistics(problem, std::span(call.results).subspan(1),
                  {&problem.mean, &problem.variance, &problem.mean_rest});
  return problem;
}

ChannelNorm BatchNormBackward::decode(Call& call) {
  const bool residual = call.attribute<bool>("residual");
  ChannelNorm problem;
  problem.backward = true;
  decode_problem(problem, call, 9 + residual, 3 + residual);
  decode_inputs(problem, call, residual);
  problem.from_result = call.attribute<bool>("from_result");
  require(!problem.from_result || (residual && problem.activation.kind == NormActivation::kRelu),
          "from_result needs a residual and a ReLU");
  const auto rest = std::span(call.operands).subspan(3 + residual);
  take_statistics(problem, rest, {&problem.mean, &problem.variance, &problem.mean_rest});
  problem.dy = take_floats(rest[3], problem.result);
  take_statistics(problem, rest.subspan(4), {&problem.dmean, &problem.dvariance});
  problem.dscale = take_per_example(problem, call.results[1], problem.channels());
  problem.dbias = take_per_example(problem, call.results[2], problem.channels());
  if (residual) {
    problem.dresidual = take_floats(call.results[3], problem.result);
    require(problem.dresidual.type == problem.dy.type, "dresidual must have the type of dy");
  }
  return problem;
}

}  // namespace xdnn
