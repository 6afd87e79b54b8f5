#include "ffi/decode/cpu_contraction.h"

#include <cstring>

#include "common/packed_layout.h"

namespace xdnn {
namespace {

constexpr std::int64_t kNoSide = -1;

std::int64_t bias_side(const Call& call) { return call.attribute_or("bias_gradient_of", kNoSide); }

// `is_summed(of_lhs, axis)` says whether the contraction sums over an axis of a factor.
template <class IsSummed>
void decode(Contraction& problem, Array bias_gradient, const Call& call, IsSummed is_summed) {
  if (call.attribute_or("rounds_factors", false)) {
    for (Factor* factor : {&problem.lhs, &problem.rhs}) {
      require(factor->type == DType::kF32 || factor->type == DType::kBF16,
              "factors that are rounded must be f32 or bf16");
      if (factor->type == DType::kF32) factor->type = DType::kF32AsBF16;
    }
  }
  problem.rhs.has_seven_bits = call.attribute_or("seven_bit_weights", false);
  require(!problem.rhs.has_seven_bits || problem.rhs.type == DType::kI8,
          "weights of seven bits must be int8");
  if (bias_side(call) == kNoSide) return;
  const bool of_lhs = problem.bias_gradient_of_lhs = bias_side(call) == 0;
  const Factor& factor = of_lhs ? problem.lhs : problem.rhs;
  require(is_float(factor.type) && factor.type != DType::kF64 && problem.lhs.elements() > 0 &&
              problem.rhs.elements() > 0 && problem.result.elements() > 0,
          "a bias gradient needs a factor in f32, bf16 or f16, and no empty array");
  const int summed = factor.rank() - bias_gradient.rank();
  bool fits = summed >= 0 && bias_gradient.type == DType::kF32;
  for (int axis = 0; fits && axis < factor.rank(); ++axis) {
    fits = is_summed(of_lhs, axis) == (axis < summed) &&
           (axis < summed || factor.shape[axis] == bias_gradient.shape[axis - summed]);
  }
  require(fits, "a bias gradient must be f32, and have its factor's axes after the summed ones");
  problem.bias_gradient = std::move(bias_gradient);
}

}  // namespace

Array take_bias_gradient(Call& call) {
  const std::int64_t side = bias_side(call);
  if (side == kNoSide) return {};
  require(side == 0 || side == 1, "bias_gradient_of must be 0 or 1");
  require(call.results.size() >= 2, "the bias gradient is missing");
  Array found = std::move(call.results[1]);
  call.results.erase(call.results.begin() + 1);
  return found;
}

Array take_packed_weights(Call& call) {
  const auto shape = call.attribute_or("packed_shape", Integers());
  if (shape.empty()) return {};
  const auto type = call.attribute<std::int64_t>("packed_type");
  require(type >= 0 && type <= std::int64_t(DType::kU8), "packed_type must be a factor's type");
  double count = 1;
  for (const Index size : shape) count *= size > 0 ? double(size) : 0x1p57;
  require(count <= 0x1p56, "packed_shape must be positive, with a product of at most 2^56");
  require(bias_side(call) == kNoSide && !call.attribute_or("rounds_factors", false),
          "packed weights have no bias gradient, and are not rounded");
  require(call.operands.size() >= 2 && call.operands[1].type == DType::kU32 &&
              call.operands[1].rank() == 1 &&
              call.operands[1].bytes() >= PackedLayout::kHeaderBytes,
          "packed weights must be a vector of uint32 that starts with a header");
  Array& rhs = call.operands[1];
  Array words =
      std::exchange(rhs, {placeholder_address(), DType(type), {shape.begin(), shape.end()}});
  PackedLayout layout = {.width = 1};
  if (words.data != placeholder_address()) std::memcpy(&layout, words.data, sizeof layout);
  if (layout.width == 0) {
    require(words.bytes() == PackedLayout::kHeaderBytes + round_up(rhs.bytes(), 4),
            "the packed weights have the wrong size");
    rhs.data = words.data + PackedLayout::kHeaderBytes;
    words = {};
  }
  if (call.attribute<bool>("zero_points")) {
    require(call.operands.size() >= 3, "operands are missing");
    call.operands.insert(call.operands.begin() + 3,
                         {nullptr, DType::kI32, Dimensions(shape.size(), 1)});
  }
  return words;
}

void decode_cpu_attributes(Convolution& problem, Array bias_gradient, const Call& call) {
  require(bias_side(call) == kNoSide || problem.pass == Pass::kWeights,
          "only a weight gradient has a bias gradient");
  if (problem.packed_rhs.data) problem.fast_math = false;  // Winograd packs in its own way.
  decode(problem, std::move(bias_gradient), call, [&](bool, int axis) {
    return axis >= problem.outer_rank && axis < problem.result.rank() - 1;
  });
}

void decode_cpu_attributes(Matmul& problem, Array bias_gradient, const Call& call) {
  decode(problem, std::move(bias_gradient), call, [&](bool of_lhs, int index) {
    return std::ranges::any_of(problem.axes, [&](const MatmulAxis& axis) {
      return (of_lhs ? axis.lhs : axis.rhs) == index && axis.result == MatmulAxis::kAbsent;
    });
  });
}

}  // namespace xdnn
