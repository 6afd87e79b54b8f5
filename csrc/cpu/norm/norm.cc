// Layer norm and RMS norm. Each block of rows is read from memory once: the kernels measure it, and
// then write its result while they prefetch the next block. Rows that are very long, or long and
// few, are split between tasks instead. They are read twice, in two rounds of tasks.
#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/gemm/output.h"
#include "cpu/isa/isa.h"
#include "cpu/norm/long_sums.h"
#include "cpu/norm/partition.h"
#include "cpu/operations.h"

namespace xdnn::cpu {
namespace {

// The first of the normalised axes from which on the steps can take them as one.
int column_axis(const Norm& problem) {
  int axis = problem.first_axis();
  while (!Output::can_merge_columns(problem, axis)) ++axis;
  return axis;
}

struct Plan {
  Plan(const Norm& norm, const Isa& isa)
      : problem(norm),
        routines(*isa.routines),
        kernels(*routines.norm),
        partition(norm, *isa.tuning),
        narrow(4 * partition.columns < 2 * routines.vector_bytes),
        output(routines, norm, column_axis(norm)),
        output_columns(norm.result.elements(column_axis(norm))) {
    const DType type = norm.result.type;
    if (narrow || norm.accumulator.data || norm.steps.size() > 1) return;
    const bool kernels_store = norm.backward ? type == norm.x.type || type == DType::kF32
                                             : is_float(type) && type != DType::kF64;
    if (!kernels_store) return;
    for (const Step& step : norm.steps) {
      const Op* found = std::ranges::find(kNormActivations, step.op);
      if (!norm.backward && found != std::end(kNormActivations) && type == norm.x.type)
        activation = found;
      if (norm.backward && step.op == Op::kAdd && !step.quantized &&
          step.operands[0].type == type && step.operands[0].shape == norm.x.shape)
        addend = &step.operands[0];
    }
    direct = norm.steps.empty() || activation || addend;
    const bool whole_lines =
        (std::uintptr_t(norm.result.data) | rows_of(norm.result).stride) % 64 == 0;
    non_temporal =
        direct && whole_lines && norm.result.bytes() >= isa.tuning->norm_non_temporal_bytes;
  }

  // An array with the shape of x or of the scale.
  FloatRows rows_of(const Array& array) const {
    return {{array.data, partition.columns * size_of(array.type)}, array.type};
  }

  const Norm& problem;
  const Routines& routines;
  const NormKernels& kernels;
  const NormPartition partition;
  const bool narrow;  // Rows shorter than the kernels' two vectors go through padded copies.
  const Output output;
  const Index output_columns;
  // Whether the kernels write the result, with the one step that it may have, or leave f32 values
  // to the epilogue.
  bool direct = false;
  bool non_temporal = false;
  const Op* activation = nullptr;
  const Array* addend = nullptr;
};

// Room for f32 rows that the kernels and the epilogue may overrun by up to two vectors.
FloatRows padded_rows(Scratch& memory, Index rows, Index columns) {
  const Index stride = round_up(4 * columns, 2 * kMaxVectorBytes);
  return {{memory.reserve(rows * stride), stride}, DType::kF32};
}

class Worker {
 public:
  // `long_rows` is null unless rows are split between tasks.
  Worker(const Plan& plan, RowMoments* long_rows)
      : plan_(plan), problem_(plan.problem), partition_(plan.partition), long_rows_(long_rows) {
    block_.centred = problem_.centred;
    block_.epsilon = problem_.epsilon;
    block_.epsilon_outside = problem_.epsilon_outside;
    block_.activation = plan.activation;
    block_.non_temporal = plan.non_temporal;
    block_.next_stride = partition_.columns;
  }

  ~Worker() {
    if (plan_.non_temporal) plan_.kernels.fence();
  }

  // The first round for split rows, which leaves the statistics of each piece in `long_rows`.
  void measure(const NormTask& task) {
    start(task);
    block_.only_measured = true;
    partition_.for_blocks(task, [&](Interval rows, Index next) {
      read(rows, task.columns.first, next, false);
      plan_.kernels.measure(block_, moments_);
      for (Index m = 0; m < rows.size(); ++m) {
        long_rows_[(rows.first + m) * partition_.pieces + task.piece] =
            RowMoments::of(moments_, m, block_.columns, problem_.backward);
      }
    });
  }

  void forward(const NormTask& task) {
    start(task);
    block_.bias = parameter(problem_.bias, task, bias_memory_).data;
    partition_.for_blocks(task, [&](Interval rows, Index next) {
      compute(plan_.kernels.normalize, rows, task.columns.first, next);
    });
  }

  void backward(const NormTask& task, const SplitOutput& dscale, const SplitOutput& dbias) {
    start(task);
    block_.dscale = dscale_.start(block_.period, block_.columns, block_.scale.stride);
    block_.dbias = dbias_.start(block_.period, block_.columns, block_.scale.stride);
    partition_.for_blocks(task, [&](Interval rows, Index next) {
      const Index terms = block_.period == 1 ? rows.size() : rows.size() / block_.period;
      dscale_.make_room(terms), dbias_.make_room(terms);
      compute(plan_.kernels.differentiate, rows, task.columns.first, next);
    });
    const auto target = [&](const SplitOutput& split) {
      return FloatRows{split.target().rows(), DType::kF32}.at(
          split.first_row(task.part) + task.scale_rows.first, task.columns.first);
    };
    dscale_.finish(target(dscale)), dbias_.finish(target(dbias));
  }

 private:
  void start(const NormTask& task) {
    block_.columns = task.columns.size();
    block_.period = task.scale_rows.size();
    block_.scale = parameter(problem_.scale, task, scale_memory_);
  }

  // Narrow rows are padded, and others dense.
  FloatRows copy_as_f32(FloatRows values, Index rows, Scratch& memory) const {
    const Index stride = plan_.narrow ? 2 * plan_.routines.vector_bytes : 4 * block_.columns;
    const FloatRows copy = {{memory.reserve(rows * stride), stride}, DType::kF32};
    const Matrix matrix = {values.data, values.type, values.stride / size_of(values.type), 1};
    plan_.routines.convert(copy, DType::kF32, matrix, rows, block_.columns);
    return copy;
  }

  // The task's part of the scale or the bias, in f32. Its stride does not depend on its type.
  Rows parameter(const Array& array, const NormTask& task, Scratch& memory) const {
    const FloatRows values = plan_.rows_of(array).at(task.scale_rows.first, task.columns.first);
    if (array.type == DType::kF32 && !plan_.narrow) return {values.data, 4 * block_.columns};
    return copy_as_f32(values, block_.period, memory);
  }

  // Points the block at its operands, and adds the residual on the way. `sum_is_stored` says that
  // an earlier round has done so. `next` is the element at which the next block starts.
  void read(Interval rows, Index column, Index next, bool sum_is_stored) {
    const auto in_block = [&](const Array& array) {
      return plan_.rows_of(array).at(rows.first, column);
    };
    const auto in_next = [&](const Array& array) {
      return std::uintptr_t(array.data) + next * size_of(array.type);
    };
    const Array& x = sum_is_stored ? problem_.sum : problem_.x;
    const bool adds = problem_.residual.data && !sum_is_stored;
    block_.rows = rows.size();
    block_.x = in_block(x);
    block_.dy = in_block(problem_.dy);
    block_.next_x = in_next(x);
    block_.next_second = in_next(problem_.backward ? problem_.dy : adds ? problem_.residual : x);
    if (plan_.addend) {
      block_.addend = in_block(*plan_.addend);
      block_.next_addend = in_next(*plan_.addend);
    }
    if (adds) {
      const Index count = block_.rows * block_.columns;
      Byte* sum = problem_.sum.data ? in_block(problem_.sum).data
                                    : sum_memory_.reserve(count * size_of(x.type));
      plan_.kernels.add(sum, block_.x.data, in_block(problem_.residual).data, x.type, count);
      block_.x.data = sum;
    }
    if (plan_.narrow) {
      block_.x = copy_as_f32(block_.x, block_.rows, x_memory_);
      if (problem_.backward) block_.dy = copy_as_f32(block_.dy, block_.rows, dy_memory_);
    }
  }

  void find_moments(Index first_row) {
    if (partition_.pieces == 1) return plan_.kernels.measure(block_, moments_);
    for (Index m = 0; m < block_.rows; ++m)
      (long_rows_ ? long_rows_[(first_row + m) * partition_.pieces] : measure_in_pieces(m))
          .store(moments_, m);
  }

  RowMoments measure_in_pieces(Index m) const {
    NormBlock piece = block_;
    piece.rows = piece.period = 1;
    Moments moments;
    RowMoments total;
    for (Index i = 0; i < partition_.pieces; ++i) {
      const Interval columns = partition_.piece(i);
      piece.columns = columns.size();
      piece.x = block_.x.at(m, columns.first);
      piece.dy = block_.dy.at(m, columns.first);
      piece.scale.data = block_.scale[m % block_.period] + 4 * columns.first;
      plan_.kernels.measure(piece, moments);
      total.include(RowMoments::of(moments, 0, piece.columns, problem_.backward));
    }
    return total;
  }

  void compute(void (*kernel)(const NormBlock&, const Moments&), Interval rows, Index column,
               Index next) {
    const bool sum_is_stored = long_rows_ && problem_.sum.data;
    read(rows, column, next, sum_is_stored);
    find_moments(rows.first);
    block_.result = plan_.direct ? plan_.rows_of(problem_.result).at(rows.first, column)
                                 : padded_rows(value_memory_, block_.rows, block_.columns);
    kernel(block_, moments_);
    if (!plan_.direct) apply_steps(rows.first, column);
  }

  void apply_steps(Index first_row, Index column) {
    const Index width = plan_.output_columns;
    if (width == partition_.columns) {
      return plan_.output.finish(block_.result, DType::kF32, block_.rows, block_.columns, first_row,
                                 1, column);
    }
    // A step's operand varies along only some of the normalised axes, so the epilogue's rows are
    // shorter than ours. It writes past the end of each, and therefore gets a copy.
    const Rows copy = padded_rows(segment_memory_, 1, smaller(width, block_.columns));
    for (Index m = 0; m < block_.rows; ++m) {
      for (Index n = 0, count; n < block_.columns; n += count) {
        const Index element = (first_row + m) * partition_.columns + column + n;
        count = smaller(width - element % width, block_.columns - n);
        std::memcpy(copy.data, block_.result[m] + 4 * n, 4 * count);
        plan_.output.finish(copy, DType::kF32, 1, count, element / width, 1, element % width);
      }
    }
  }

  const Plan& plan_;
  const Norm& problem_;
  const NormPartition& partition_;
  RowMoments* long_rows_;
  NormBlock block_ = {};
  Moments moments_ = {};
  GradientSums dscale_, dbias_;
  Scratch scale_memory_, bias_memory_, sum_memory_, x_memory_, dy_memory_, value_memory_,
      segment_memory_;
};

}  // namespace

void run(const Norm& problem, const Threads& all_threads) {
  if (problem.x.elements() == 0) {
    // Only a backward pass has results that are not empty then.
    for (const Array* gradient : {&problem.dscale, &problem.dbias})
      std::fill_n(gradient->data, gradient->bytes(), Byte{0});
    return;
  }
  const Isa& isa = current_isa();
  const Plan plan(problem, isa);
  const NormPartition& partition = plan.partition;
  for (const Array* result : {&problem.sum, &problem.dscale, &problem.dbias})
    prefer_huge_pages(result->data, result->bytes());
  const Threads threads =
      all_threads.for_work(double(problem.x.elements()) * double(isa.tuning->norm_element_work) *
                           (1 + problem.backward));

  std::vector<RowMoments> long_rows(partition.splits_rows ? partition.rows * partition.pieces : 0);
  const auto for_tasks = [&](auto body) {
    run_tasks(threads, partition.tasks(), [&](TaskQueue& queue) {
      Worker worker(plan, long_rows.empty() ? nullptr : long_rows.data());
      while (const auto index = queue.next()) body(worker, partition.task(*index));
    });
  };
  if (partition.splits_rows) {
    for_tasks([](Worker& worker, const NormTask& task) { worker.measure(task); });
    // Each row's first piece takes in the others.
    for (auto row = long_rows.begin(); row != long_rows.end(); row += partition.pieces) {
      for (Index i = 1; i < partition.pieces; ++i) row->include(row[i]);
    }
  }
  if (!problem.backward)
    return for_tasks([](Worker& worker, const NormTask& task) { worker.forward(task); });

  const Output dscale(plan.routines, plan.rows_of(problem.dscale), DType::kF32);
  const Output dbias(plan.routines, plan.rows_of(problem.dbias), DType::kF32);
  const auto in_parts = [&](const Output& output) {
    return SplitOutput(plan.routines, output, partition.parts, partition.scale_rows,
                       partition.columns, DType::kF32);
  };
  const SplitOutput dscale_parts = in_parts(dscale), dbias_parts = in_parts(dbias);
  for_tasks([&](Worker& worker, const NormTask& task) {
    worker.backward(task, dscale_parts, dbias_parts);
  });
  dscale_parts.combine(threads), dbias_parts.combine(threads);
}

std::string kernel_name(const Norm& problem) {
  if (problem.x.elements() == 0) return "none: there are no rows";
  return NormPartition(problem, *current_isa().tuning).splits_rows ? "split rows" : "whole rows";
}

}  // namespace xdnn::cpu
