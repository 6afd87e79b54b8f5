#include "cpu/gemm/kernel_choice.h"

#include <algorithm>
#include <cstring>

#include "common/packed_layout.h"

namespace xdnn::cpu {
namespace {

struct Range {
  Index low, high;
};

// Of a factor's zero points, once the factor is seen as uint8. A plan takes them to be 0.
Range zero_range(const Factor& factor) {
  const Array& zero = factor.zero_point;
  const Index shift = factor.type == DType::kI8 ? 128 : 0;
  if (!zero.data || zero.data == placeholder_address()) return {shift, shift};
  const auto* first = reinterpret_cast<const std::int32_t*>(zero.data);
  const auto [low, high] = std::minmax_element(first, first + zero.elements());
  return {*low + shift, *high + shift};
}

using Types = SmallVector<DType, 3>;

// The operand types of A that give exact sums, the fastest first. f64 is the 64-bit accumulator.
Types integer_types(const Contraction& problem, GemmShape shape, Range lhs, Range rhs) {
  const auto reach = [](Range zero) { return larger(zero.high, 255 - zero.low); };
  if (larger(reach(lhs), reach(rhs)) > INT16_MAX) return {DType::kF64};
  const double largest_sum = double(shape.terms) * double(reach(lhs) * reach(rhs));
  if (shape.depthwise) return {largest_sum <= 0x1p24 ? DType::kF32 : DType::kF64};
  const bool wraps = problem.steps.empty() && problem.result.type == DType::kI32;
  if (largest_sum >= 0x1p31 && !wraps) return {DType::kF64};
  // The uint8 by int8 kernels need weights whose zero point is 0 as int8. They store padding as A's
  // zero point, so that must fit uint8.
  const bool bytes = rhs.low == 128 && rhs.high == 128 && lhs.low >= 0 && lhs.high <= 255;
  if (!bytes) return {DType::kI16};
  // A kernel for int8 by int8 needs no copy of such an A, and no correction of its sums. It reads
  // the same packed weights.
  if (problem.lhs.type == DType::kI8 && lhs.low == 128 && lhs.high == 128)
    return {DType::kI8, DType::kU8, DType::kI16};
  return {DType::kU8, DType::kI16};
}

Types operand_types(const Contraction& problem, GemmShape shape) {
  const DType lhs = problem.lhs.type, rhs = problem.rhs.type;
  const Range lhs_zero = zero_range(problem.lhs);
  const Range rhs_zero = zero_range(problem.rhs);
  if (lhs == DType::kF64 || rhs == DType::kF64) return {DType::kF64};
  if (is_byte(lhs) && is_byte(rhs)) return integer_types(problem, shape, lhs_zero, rhs_zero);
  const auto is_bf16 = [](DType type) { return type == DType::kBF16 || type == DType::kF32AsBF16; };
  if (is_bf16(lhs) && is_bf16(rhs)) return {DType::kBF16, DType::kF32};
  return {DType::kF32};
}

WeightBound weight_bound(const Contraction& problem) {
  if (!problem.rhs.has_seven_bits) return WeightBound::kNone;
  const Byte* const header = problem.packed_rhs.data;
  std::uint32_t is_small = 0;
  if (header && header != placeholder_address())
    std::memcpy(&is_small, header + 4 * PackedLayout::kSmallQuadsWord, 4);
  return is_small ? WeightBound::kSmallQuads : WeightBound::kSevenBits;
}

const Microkernel* find(const Isa& isa, DType type, Form form, Index columns,
                        WeightBound bound = WeightBound::kNone) {
  const Microkernel* best = nullptr;
  for (const Microkernel* kernel : isa.microkernels) {
    if (kernel->a_type != type || kernel->form != form) continue;
    if (kernel->needed_bound > bound) continue;
    // The list has a wide kernel before its narrow, taller one. That is better if it still covers
    // all the columns, or if the wide one would end in a much narrower panel and it does not.
    const bool fits_better = best && kernel->columns >= 3 * kernel->column_step &&
                             columns % kernel->columns == 0 && columns % best->columns != 0 &&
                             columns < 8 * best->columns;
    if (!best || (kernel->row_run == best->row_run && kernel->rows > best->rows &&
                  kernel->columns < best->columns && (kernel->columns >= columns || fits_better))) {
      best = kernel;
    }
  }
  return best;
}

}  // namespace

const Microkernel* grouped_microkernel(const Isa& isa, const Convolution& problem) {
  const DType lhs = problem.lhs.type, rhs = problem.rhs.type;
  if (problem.groups == 1 || problem.channels != problem.features || lhs == DType::kF64 ||
      rhs == DType::kF64 || (is_byte(lhs) && is_byte(rhs)))
    return nullptr;
  const Form form = problem.pass == Pass::kWeights ? Form::kGroupedGradient : Form::kGrouped;
  for (const Microkernel* kernel : isa.microkernels) {
    if (kernel->form == form && kernel->depth_step == problem.channels) return kernel;
  }
  return nullptr;
}

const Microkernel& choose_microkernel(const Isa& isa, const Contraction& problem, GemmShape shape) {
  const Types types = operand_types(problem, shape);
  const Form form = shape.depthwise ? Form::kDepthwise : Form::kOuter;
  const Microkernel* kernel = nullptr;
  for (auto type = types.begin(); !kernel; ++type)
    kernel = find(isa, *type, form, shape.columns, weight_bound(problem));

  // With few columns most lanes would idle. The dot form fills them, but ends with a sum across
  // each vector, which only a long enough sum repays.
  const Index lanes = isa.routines->vector_bytes / 4;
  if (form == Form::kOuter && types.back() == DType::kF32 && kernel->row_run == 1 &&
      2 * shape.columns <= lanes && 2 * shape.contiguous > lanes &&
      shape.terms >= 2 * shape.columns * lanes) {
    return *find(isa, DType::kF32, Form::kDot, shape.columns);
  }
  return *kernel;
}

bool needs_column_sums(const Microkernel& kernel, const Contraction& problem) {
  return kernel.a_type == DType::kU8 && zero_range(problem.lhs).high != 0;
}

}  // namespace xdnn::cpu
