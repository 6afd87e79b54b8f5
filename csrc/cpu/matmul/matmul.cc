// Matrix products. A task packs a block of B into the second-level cache and passes rows of A by
// it. A product with very few rows goes to in_place.h instead.
#include <algorithm>
#include <cstring>

#include "cpu/gemm/bias_gradient.h"
#include "cpu/gemm/multiplier.h"
#include "cpu/gemm/packed_weights.h"
#include "cpu/gemm/teams.h"
#include "cpu/matmul/in_place.h"
#include "cpu/operations.h"

namespace xdnn::cpu {
namespace {

struct Task {
  Index batch, part;
  Interval rows, columns, pieces;
  Index first_row;  // Added to the result's rows.
  // The rows during which this block's worker prefetches its next block of packed weights.
  Interval prefetching;
};

class Worker {
 public:
  Worker(const MatmulPlan& plan, const PackedWeights& given, const Output& output,
         BiasGradient* bias_gradient)
      : plan_(plan),
        matrices_(plan.matrices),
        kernel_(plan.kernel),
        given_(given),
        output_(output),
        bias_gradient_(bias_gradient),
        is_warm_(given && is_warm(matrices_.problem, plan.tuning)),
        packer_(*plan.isa.routines),
        multiplier_(kernel_, is_warm_) {}

  void run(const Task& task) {
    list_rows(task);
    const bool is_repeat = std::exchange(last_columns_, task.columns) == task.columns;
    if (task.pieces.size() > 1) multiplier_.begin(Index(result_rows_.size()), task.columns.size());
    for (Index piece = task.pieces.first; piece < task.pieces.end; ++piece) {
      const Index slice = piece / plan_.chunks, k = piece % plan_.chunks * plan_.blocking.depth;
      const Index depth = smaller(matrices_.depth - k, plan_.blocking.depth);
      const Chunk chunk = {piece == task.pieces.first, piece + 1 == task.pieces.end};
      const Matrix b = matrices_.b(task.batch, slice).at(k, task.columns.first);
      take_block_of_b(b, k, depth, task.columns, chunk);
      if (given_) aim_prefetches(task, k, chunk, is_repeat);
      if (bias_gradient_ && !matrices_.problem.bias_gradient_of_lhs && task.rows.first == 0)
        bias_gradient_->add(task.part, b, depth, task.columns);
      multiply_bands(task, matrices_.a(task.batch, slice).at(0, k), depth, chunk);
    }
  }

 private:
  // `is_repeat` if the last task had the same columns, whose chunks may then still be cached.
  void aim_prefetches(const Task& task, Index k, Chunk chunk, bool is_repeat) {
    prefetching_ = chunk.last ? task.prefetching : task.rows;
    // A single tile of rows reads B as one stream, which the processor follows by itself.
    const bool is_needless =
        matrices_.rows <= kernel_.rows || prefetching_.size() == 0 ||
        (!chunk.last && is_repeat &&
         stays_cached(plan_.tuning, kernel_, matrices_.depth, task.columns.size()));
    next_weights_ =
        is_needless ? Upcoming()
                    : given_.after(0, {k, k + panels_.depth}, task.columns, plan_.blocking.depth);
  }

  Upcoming weights_to_prefetch(Interval rows) const {
    const Index first = larger(rows.first - prefetching_.first, 0),
                end = rows.end - prefetching_.first;
    return first < end ? next_weights_.shares(first, end, prefetching_.size()) : Upcoming();
  }

  void multiply_bands(const Task& task, const Matrix& a, Index depth, Chunk chunk) {
    const bool readable =
        a.type == kernel_.a_type && a.column_stride == 1 && depth == panels_.depth;
    // The multiplier itself prefetches single rows that it reads in place.
    const bool is_one_band = readable && kernel_.row_run == 1;
    const Index band = is_one_band ? task.rows.size() : plan_.band;
    // This worker's next task will usually have the rows that follow.
    const Index last = chunk.first && chunk.last ? matrices_.rows : task.rows.end;
    const Block all = {0, 0, panels_.depth};
    for (Index row = task.rows.first; row < task.rows.end; row += band) {
      const Interval rows = {row, smaller(row + band, task.rows.end)};
      const Matrix first = a.at(row, 0);
      const bool has_whole_runs = rows.size() % kernel_.row_run == 0;
      const RowSet set =
          readable && has_whole_runs
              ? row_set(first.data, a.row_stride * size_of(a.type), rows.size(), is_one_band)
              : staged_rows(first, rows.size(), depth);
      if (bias_gradient_ && matrices_.problem.bias_gradient_of_lhs && task.columns.first == 0)
        bias_gradient_->add(task.part, first.transposed(), depth, rows);
      const Index slot = row - task.rows.first;
      multiplier_.prefetch_meanwhile(
          !is_one_band && !(is_warm_ && readable) && rows.end < last
              ? upcoming_band(a.at(rows.end, 0), smaller(last - rows.end, band), depth)
              : Upcoming(),
          weights_to_prefetch(rows));
      const Destination destination = {result_rows_.data() + slot,
                                       task.columns.first,
                                       zeros_.empty() ? nullptr : zeros_.data() + slot,
                                       column_sums_,
                                       slot,
                                       has_whole_runs ? row_step_ : 0};
      multiplier_.multiply(set, panels_, {&all, depth > 0 ? 1u : 0u}, chunk, output_, destination);
    }
  }

  static Upcoming upcoming_band(const Matrix& a, Index rows, Index depth) {
    if (a.column_stride == 1) return {a, rows, depth};
    return a.row_stride == 1 ? Upcoming{a.transposed(), depth, rows} : Upcoming();
  }

  void list_rows(const Task& task) {
    const Index first = matrices_.result_row(task.batch, task.rows.first);
    const Index step = row_step_ = matrices_.result_row(task.batch, task.rows.first + 1) - first;
    result_rows_.resize(round_up(task.rows.size(), kernel_.row_run));
    Index row = task.first_row + first;
    for (Index& each : result_rows_) each = std::exchange(row, row + step);
    std::fill(result_rows_.begin() + task.rows.size(), result_rows_.end(), kNoRow);
    if (!plan_.corrects_sums) return;
    const Matrix a = matrices_.a(task.batch, 0);
    zeros_.resize(result_rows_.size());
    for (Index i = 0; i < task.rows.size(); ++i)
      zeros_[i] = unsigned_zero(a.at(task.rows.first + i, 0));
  }

  void take_block_of_b(const Matrix& b, Index k, Index depth, Interval columns, Chunk chunk) {
    if (chunk.first && chunk.last && panels_.data && packed_ == std::pair(b.data, b.zero) &&
        columns.size() == panels_.columns)
      return;
    packed_ = {b.data, b.zero};
    if (given_) {
      const bool is_first = !panels_.data;
      panels_ = given_.block(0, {k, k + round_up(depth, kernel_.depth_step)}, columns);
      if (is_first) given_.note_first(panels_);
    } else {
      pack(b, depth, columns.size());
    }
    if (!plan_.corrects_sums) return;
    Byte* sums = sums_of_columns_.reserve(multiplier_.column_sum_bytes(columns.size()));
    multiplier_.sum_columns(panels_, chunk, sums);
    column_sums_ = reinterpret_cast<std::int32_t*>(sums);
  }

  void pack(const Matrix& b, Index depth, Index columns) {
    panels_ = Panels(kernel_, round_up(depth, kernel_.depth_step), columns);
    panels_.data = weights_.reserve(Panels(kernel_, plan_.blocking.depth, columns).bytes());
    for (Index n = 0; n < columns && depth < panels_.depth; n += panels_.width) {
      const Index written = panels_.offset(depth);
      std::memset(panels_.data + n / panels_.width * panels_.panel_stride + written, 0,
                  panels_.panel_stride - written);
    }
    packer_.pack(panels_, kernel_.b_type, 0, b, depth);
  }

  RowSet row_set(const Byte* data, Index stride, Index rows, bool prefetched) {
    const Index runs = ceil_div(rows, kernel_.row_run), step = kernel_.row_run * stride;
    if (std::exchange(start_step_, step) != step || runs > std::ssize(starts_)) {
      starts_.resize(runs);
      Index start = 0;
      for (Index& each : starts_) each = std::exchange(start, start + step);
    }
    return {data, std::span(starts_).first(runs), stride, prefetched};
  }

  RowSet staged_rows(const Matrix& a, Index rows, Index depth) {
    const Index size = size_of(kernel_.a_type), stride = spread_stride(panels_.depth * size);
    const Rows copy = {staged_.reserve(plan_.band * spread_stride(plan_.blocking.depth * size)),
                       stride};
    // Copies leave the padding after each row as it is.
    if (std::exchange(staged_depth_, depth) != depth && depth < panels_.depth) {
      for (Index i = 0; i < plan_.band; ++i)
        std::memset(copy[i] + depth * size, 0, (panels_.depth - depth) * size);
    }
    packer_.gather(copy, kernel_.a_type, a, rows, depth);
    return row_set(copy.data, stride, rows, false);
  }

  const MatmulPlan& plan_;
  const Matrices& matrices_;
  const Microkernel& kernel_;
  const PackedWeights& given_;
  const Output& output_;
  BiasGradient* const bias_gradient_;
  const bool is_warm_;
  Packer packer_;
  Multiplier multiplier_;
  Scratch weights_, sums_of_columns_, staged_;
  Panels panels_;
  Upcoming next_weights_;
  Interval prefetching_ = {0, 0}, last_columns_ = {0, 0};
  std::pair<const Byte*, const std::int32_t*> packed_;  // The origin of `panels_`, in this call.
  Index staged_depth_ = 0, row_step_ = 0, start_step_ = 0;
  const std::int32_t* column_sums_ = nullptr;
  std::vector<Index> result_rows_, starts_;
  std::vector<std::int32_t> zeros_;
};

// Whether the tasks see each value of the factor that has the bias gradient as part of one matrix.
bool passes_bias_factor(const MatmulPlan& plan) {
  const Matrices& matrices = plan.matrices;
  const bool of_lhs = matrices.problem.bias_gradient_of_lhs;
  const Matrix factor = of_lhs ? matrices.a(0, 0).transposed() : matrices.b(0, 0);
  // Of summed axes that do not merge, the depth is the longest, which need not be the innermost.
  const bool has_adjacent_rows =
      matrices.slices == 1 || factor.row_stride == matrices.problem.bias_gradient.elements();
  return matrices.batches == 1 && factor.column_stride == 1 && has_adjacent_rows;
}

// Weights can be packed before the call if they are one row-major matrix on the right.
std::optional<PackedWeights::Shape> packed_shape(const Matmul& problem, const MatmulPlan& plan) {
  const Matrices& matrices = plan.matrices;
  const Matrix b = matrices.b(0, 0);
  const auto side = &MatmulAxis::rhs;
  if (!std::ranges::equal(problem.axes, matrices.problem.axes, {}, side, side) ||
      matrices.slices != 1 || problem.rhs.elements() != matrices.depth * matrices.columns ||
      (matrices.depth > 1 && b.row_stride != matrices.columns))
    return std::nullopt;
  const Index depth = round_up(matrices.depth, plan.kernel.depth_step);
  return PackedWeights::Shape{plan.kernel, 1, 1, matrices.columns, depth, depth};
}

void multiply_packed(const MatmulPlan& plan, const PackedWeights& given, const Output& output,
                     const Threads& threads) {
  const Matrices& matrices = plan.matrices;
  const TaskShape shape = plan.divide(threads);
  const Index result_rows = matrices.problem.result.elements() / matrices.columns;
  const SplitOutput split(*plan.isa.routines, output, plan.parts, result_rows, matrices.columns,
                          plan.kernel.sum_type);
  BiasGradient bias_gradient(*plan.isa.routines, matrices.problem, plan.parts);
  const bool sums_bias = bias_gradient.is_wanted() && passes_bias_factor(plan);
  const Index pieces = ceil_div(matrices.rows, shape.rows),
              blocks = ceil_div(matrices.columns, shape.columns);
  const Index prefetching_rows =
      takes_several_blocks(threads.count, shape.teams, blocks) ? plan.tuning.prefetching_rows : 0;
  run_tasks(threads, plan.tasks(shape), [&](TaskQueue& queue) {
    Worker worker(plan, given, split.target(), sums_bias ? &bias_gradient : nullptr);
    while (const auto index = queue.next(shape.fewest_to_join)) {
      Digits digits(*index);
      Task task;
      const TeamTask place(digits, pieces, blocks, shape.teams);
      task.rows = plan.rows_of({place.piece, place.piece + 1}, shape);
      task.columns = block_of(place.block, matrices.columns, shape.columns);
      const Interval band = plan.rows_of(place.band, shape);
      task.prefetching = {larger(band.first, band.end - prefetching_rows), band.end};
      task.batch = digits.take(matrices.batches);
      task.part = digits.rest();
      task.pieces = share({0, plan.pieces()}, task.part, plan.parts);
      task.first_row = split.first_row(task.part);
      worker.run(task);
    }
  });
  split.combine(threads);
  bias_gradient.finish(sums_bias, threads);
}

}  // namespace

void run(const Matmul& problem, const Threads& threads) {
  const MatmulPlan plan(problem);
  const Matrices& matrices = plan.matrices;
  const Output output(*plan.isa.routines, matrices.problem, matrices.column_axis);
  const double work =
      double(problem.result.elements()) *
          (double(matrices.slices * matrices.depth) + plan.tuning.work_per_result) +
      plan.tuning.work_per_input * double(problem.lhs.elements() + problem.rhs.elements());
  const PackedWeights given(problem, packed_shape(problem, plan));
  if (!plan.in_place) return multiply_packed(plan, given, output, threads.for_work(work));
  multiply_in_place(plan, output, threads.for_work(work));
  BiasGradient(*plan.isa.routines, problem, 1).finish(false, threads);
}

PackedLayout best_packing(const Matmul& problem) {
  const MatmulPlan plan(problem);
  const auto shape = packed_shape(problem, plan);
  // A few rows take as long as reading B, so that must not grow.
  const bool grows = size_of(plan.kernel.b_type) > size_of(problem.rhs.type);
  return shape && !(plan.in_place && grows) ? shape->layout().value_or(PackedLayout())
                                            : PackedLayout();
}

std::string kernel_name(const Matmul& problem) {
  const MatmulPlan plan(problem);
  return plan.in_place ? "matrix-vector" : plan.kernel.name;
}

}  // namespace xdnn::cpu
