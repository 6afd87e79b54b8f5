#include "cpu/gemm/output.h"

#include <algorithm>

#include "common/fast_steps.h"
#include "cpu/gemm/whole_chains.h"

namespace xdnn::cpu {
namespace {

// Calls `visit(array, stride)` for each operand of a step, and for dropout's index.
template <class Visit>
void for_operands(const Step& step, Visit visit) {
  for (const Array& array : step.operands)
    visit(array, [&](int axis) { return array.stride(axis); });
  if (step.op == Op::kDropout) visit(Array{}, [&](int axis) { return step.index_strides[axis]; });
}

template <class Real>
void add_parts(Byte* total, const Byte* first, Index part_stride, Index parts, Index count) {
  auto* sums = reinterpret_cast<Real*>(total);
  std::copy_n(reinterpret_cast<const Real*>(first), count, sums);
  for (Index part = 1; part < parts; ++part) {
    const auto* values = reinterpret_cast<const Real*>(first + part * part_stride);
    for (Index i = 0; i < count; ++i) sums[i] += values[i];
  }
}

void add_parts_in_f64(Byte* total, const Byte* first, Index part_stride, Index parts, Index count) {
  constexpr Index kWidth = 256;
  for (Index column = 0; column < count; column += kWidth) {
    const Index width = smaller(count - column, kWidth);
    double sums[kWidth] = {};
    for (Index part = 0; part < parts; ++part) {
      const auto* values = reinterpret_cast<const float*>(first + part * part_stride) + column;
      for (Index i = 0; i < width; ++i) sums[i] += values[i];
    }
    std::copy_n(sums, width, reinterpret_cast<float*>(total) + column);
  }
}

}  // namespace

Output::Output(const Routines& routines, const Problem& problem, int column_axis)
    : routines_(routines) {
  const Array &result = problem.result, &accumulator = problem.accumulator;
  std::size_t count = 0;
  for (const Step& step : problem.steps) count += step.operands.size() + 1;
  steps_.reserve(problem.steps.size());
  maps_.reserve(count);
  operands_.reserve(count);
  for (const Step& step : problem.steps) {
    steps_.push_back(
        {step.op, step.quantized, int(step.operands.size()), operands_.data() + operands_.size()});
    for_operands(step, [&](const Array& array, auto stride) {
      const IndexMap columns(result.shape, column_axis, result.rank(), stride);
      const IndexMap& rows = maps_.emplace_back(result.shape, 0, column_axis, stride);
      operands_.push_back(rows.view(array.data, array.type, columns(1)));
    });
  }
  const Index columns = result.elements(column_axis);
  epilogue_.result = {result.data, columns * size_of(result.type)};
  epilogue_.result_type = result.type;
  epilogue_.accumulator = {accumulator.data, columns * size_of(accumulator.type)};
  epilogue_.accumulator_type = accumulator.type;
  epilogue_.steps = steps_.data(), epilogue_.step_count = std::ssize(steps_);
  epilogue_.kept_after = problem.kept_after;
  arrange_steps(problem, column_axis);
  epilogue_.requantization = as_requantization(problem, column_axis);
  light_steps_ = as_light_steps(problem, column_axis);
  prefer_huge_pages(result.data, result.bytes());
  if (accumulator.data) prefer_huge_pages(accumulator.data, accumulator.bytes());
}

Output::Output(const Routines& routines, Rows rows, DType type) : routines_(routines) {
  epilogue_.result = rows;
  epilogue_.result_type = type;
}

void Output::arrange_steps(const Problem& problem, int column_axis) {
  const StepMatcher matcher(problem, column_axis);
  FastSteps fast = matcher.split([&](const Step& step) {
    if (matcher.is_residual(step)) return step.operands[0].type == problem.result.type;
    return step.op == Op::kRelu || step.op == Op::kQuantize;
  });
  // Steps at the ends alone are quicker still.
  const bool has_middle = !fast.rest.empty() || problem.accumulator.data;
  epilogue_.in_registers = has_middle && fits_registers(problem);
  if (problem.kept_after > 0) fast = {.rest = problem.steps};
  // The kernels have a shorter path for a shift alone.
  if (!fast.mean && !fast.scale && !fast.shift) std::swap(fast.bias, fast.shift);

  const auto view = [&](const Step* step) { return steps_.data() + (step - problem.steps.data()); };
  const auto operands = [&](const Step* step) { return step ? view(step)->operands : nullptr; };
  epilogue_.leading = {operands(fast.bias), operands(fast.mean), operands(fast.scale),
                       operands(fast.second_scale), operands(fast.shift)};
  epilogue_.first_step = view(fast.rest.data());
  epilogue_.end_step = epilogue_.first_step + fast.rest.size();
  const bool scaled = fast.residual && fast.residual->op == Op::kSum;
  epilogue_.trailing = {.residual = operands(fast.residual),
                        .residual_scale = scaled ? operands(fast.residual) + 1 : nullptr,
                        .relu = fast.activation != nullptr,
                        .quantize = operands(fast.quantize)};
}

bool Output::read_in_place(const Problem& problem) {
  return epilogue_.in_registers = fits_registers(problem);
}

bool Output::can_merge_columns(const Problem& problem, int column_axis) {
  bool linear = true;
  for (const Step& step : problem.steps) {
    for_operands(step, [&](const Array&, auto stride) {
      linear &=
          IndexMap(problem.result.shape, column_axis, problem.result.rank(), stride).is_linear();
    });
  }
  return linear;
}

// Whole rows: the epilogue passes over a row too quickly for the processor to fetch it meanwhile.
void Output::list_prefetches(std::span<const Index> rows, Index column, Index columns,
                             PrefetchList& prefetches) const {
  const auto add_rows = [&](const Byte* data, Index size, auto row_offset) {
    for (const Index row : rows) {
      if (row != kNoRow) prefetches.add(data + row_offset(row) + column * size, columns * size);
    }
  };
  const Rows result = epilogue_.result;
  add_rows(result.data, size_of(epilogue_.result_type),
           [&](Index row) { return row * result.stride; });
  if (const Rows kept = epilogue_.accumulator; kept.data)
    add_rows(kept.data, size_of(epilogue_.accumulator_type),
             [&](Index row) { return row * kept.stride; });
  const Byte* previous = nullptr;
  for (const StepOperand& operand : operands_) {
    if (!operand.data || operand.axis_count != 1 || operand.column_stride != 1) continue;
    if (std::exchange(previous, operand.data) == operand.data) continue;
    const Index size = size_of(operand.type);
    add_rows(operand.data, size, [&](Index row) { return operand.row_offset(row) * size; });
  }
}

void Output::finish(Rows sums, DType type, Index rows, Index columns, Index first_row,
                    Index row_step, Index column) const {
  Byte* pointers[kMaxTileRows];
  Index result_rows[kMaxTileRows];
  for (Index first = 0; first < rows; first += kMaxTileRows) {
    const Index count = smaller(rows - first, kMaxTileRows);
    for (Index m = 0; m < count; ++m) {
      pointers[m] = sums[first + m];
      result_rows[m] = first_row + (first + m) * row_step;
    }
    finish({pointers, result_rows, count, type, column, columns});
  }
}

SplitOutput::SplitOutput(const Routines& routines, const Output& output, Index parts, Index rows,
                         Index columns, DType type)
    : output_(output),
      parts_(parts),
      rows_(rows),
      columns_(columns),
      type_(type),
      partial_(routines,
               {parts > 1 ? memory_.reserve(parts * rows * columns * size_of(type)) : nullptr,
                columns * size_of(type)},
               type) {}

void SplitOutput::combine(const Threads& threads) const {
  if (parts_ == 1) return;
  const Rows parts = partial_.rows();
  // A task makes this many additions. Each addition waits for memory, and so costs this many
  // multiply-adds.
  constexpr Index kTaskAdditions = 16384;
  constexpr double kWorkPerAddition = 16;
  const Index height = ceil_div(kTaskAdditions, parts_ * columns_),
              stride = round_up(parts.stride, kMaxVectorBytes);
  const auto add = type_ == DType::kF64       ? add_parts<double>
                   : type_ != DType::kF32     ? add_parts<std::uint32_t>
                   : parts_ > kMostPartsInF32 ? add_parts_in_f64
                                              : add_parts<float>;
  const double work = kWorkPerAddition * double(parts_ * rows_ * columns_);
  run_tasks(threads.for_work(work), ceil_div(rows_, height), [&](TaskQueue& queue) {
    Scratch memory;
    const Rows totals = {memory.reserve(height * stride), stride};
    while (const auto task = queue.next()) {
      const Index first = *task * height, count = smaller(height, rows_ - first);
      for (Index m = 0; m < count; ++m)
        add(totals[m], parts[first + m], rows_ * parts.stride, parts_, columns_);
      output_.finish(totals, type_, count, columns_, first, 1, 0);
    }
  });
}

}  // namespace xdnn::cpu
