// Matrix products. A task packs a block of B into the second-level cache and passes rows of A by
// it. A product with very few rows goes to in_place.h instead.
#include <cstring>

#include "cpu/gemm/multiplier.h"
#include "cpu/matmul/in_place.h"
#include "cpu/operations.h"

namespace xdnn::cpu {
namespace {

struct Task {
  Index batch;
  Interval rows, columns, pieces;
  Index first_row;  // Added to the result's rows.
};

class Worker {
 public:
  Worker(const MatmulPlan& plan, const Output& output)
      : plan_(plan),
        matrices_(plan.matrices),
        kernel_(plan.kernel),
        output_(output),
        packer_(*plan.isa.routines),
        multiplier_(kernel_) {}

  void run(const Task& task) {
    list_rows(task);
    if (task.pieces.size() > 1) multiplier_.begin(Index(result_rows_.size()), task.columns.size());
    const Tuning& tuning = plan_.tuning;
    const Index band =
        kernel_.rows * (kernel_.row_run > 1 ? tuning.band_tiles_with_runs : tuning.band_tiles);
    for (Index piece = task.pieces.first; piece < task.pieces.end; ++piece) {
      const Index slice = piece / plan_.chunks, k = piece % plan_.chunks * plan_.blocking.depth;
      const Index depth = smaller(matrices_.depth - k, plan_.blocking.depth);
      const Chunk chunk = {piece == task.pieces.first, piece + 1 == task.pieces.end};
      pack(matrices_.b(task.batch, slice).at(k, task.columns.first), depth, task.columns.size(),
           chunk);
      const Block all = {0, 0, panels_.depth};
      const Matrix a = matrices_.a(task.batch, slice).at(task.rows.first, k);
      for (Index row = 0; row < task.rows.size(); row += band) {
        const RowSet rows = rows_of(a.at(row, 0), smaller(task.rows.size() - row, band), depth);
        const Destination destination = {result_rows_.data() + row, task.columns.first,
                                         zeros_.empty() ? nullptr : zeros_.data() + row,
                                         column_sums_, row};
        multiplier_.multiply(rows, panels_, {&all, depth > 0 ? 1u : 0u}, chunk, output_,
                             destination);
      }
    }
  }

 private:
  void list_rows(const Task& task) {
    const Index first = matrices_.result_row(task.batch, task.rows.first);
    const Index step = matrices_.result_row(task.batch, task.rows.first + 1) - first;
    result_rows_.assign(round_up(task.rows.size(), kernel_.row_run), kNoRow);
    for (Index i = 0; i < task.rows.size(); ++i)
      result_rows_[i] = task.first_row + first + i * step;
    if (kernel_.a_type != DType::kU8) return;
    const Matrix a = matrices_.a(task.batch, 0);
    zeros_.resize(result_rows_.size());
    for (Index i = 0; i < task.rows.size(); ++i)
      zeros_[i] = unsigned_zero(a.at(task.rows.first + i, 0));
  }

  void pack(const Matrix& b, Index depth, Index columns, Chunk chunk) {
    if (plan_.pieces() == 1 && panels_.data && packed_ == std::pair(b.data, b.zero) &&
        columns == panels_.columns)
      return;
    packed_ = {b.data, b.zero};
    panels_ = Panels(kernel_, round_up(depth, kernel_.depth_step), columns);
    panels_.data = weights_.reserve(Panels(kernel_, plan_.blocking.depth, columns).bytes());
    for (Index n = 0; n < columns && depth < panels_.depth; n += panels_.width) {
      const Index written = panels_.offset(depth);
      std::memset(panels_.data + n / panels_.width * panels_.panel_stride + written, 0,
                  panels_.panel_stride - written);
    }
    packer_.pack(panels_, kernel_.b_type, 0, b, depth);
    if (kernel_.a_type != DType::kU8) return;
    Byte* sums = sums_of_columns_.reserve(multiplier_.column_sum_bytes(columns));
    multiplier_.sum_columns(panels_, chunk, sums);
    column_sums_ = reinterpret_cast<std::int32_t*>(sums);
  }

  RowSet rows_of(const Matrix& a, Index rows, Index depth) {
    const Index size = size_of(kernel_.a_type);
    RowSet set = {a.data, {}, a.row_stride * size, true};
    if (a.type != kernel_.a_type || a.column_stride != 1 || depth < panels_.depth ||
        kernel_.row_run > 1) {
      set.run_stride = spread_stride(panels_.depth * size);
      const Rows copy = {staged_.reserve(round_up(rows, kernel_.row_run) * set.run_stride),
                         set.run_stride};
      packer_.gather(copy, kernel_.a_type, a, rows, depth);
      for (Index i = 0; i < rows && depth < panels_.depth; ++i)
        std::memset(copy[i] + depth * size, 0, (panels_.depth - depth) * size);
      set.base = copy.data;
      set.in_place = false;
    }
    starts_.clear();
    for (Index i = 0; i < rows; i += kernel_.row_run) starts_.push_back(i * set.run_stride);
    set.starts = starts_;
    return set;
  }

  const MatmulPlan& plan_;
  const Matrices& matrices_;
  const Microkernel& kernel_;
  const Output& output_;
  Packer packer_;
  Multiplier multiplier_;
  Scratch weights_, sums_of_columns_, staged_;
  Panels panels_;
  std::pair<const Byte*, const std::int32_t*> packed_;  // The origin of `panels_`, in this call.
  const std::int32_t* column_sums_ = nullptr;
  std::vector<Index> result_rows_, starts_;
  std::vector<std::int32_t> zeros_;
};

void multiply_packed(const MatmulPlan& plan, const Output& output, const Threads& threads) {
  const Matrices& matrices = plan.matrices;
  const Tuning& tuning = plan.tuning;
  const Microkernel& kernel = plan.kernel;
  const Index natural_tasks = matrices.batches * ceil_div(matrices.rows, tuning.split_k_block) *
                              ceil_div(matrices.columns, tuning.split_k_block);
  const bool splittable =
      is_float(matrices.problem.lhs.type) || is_float(matrices.problem.rhs.type);
  const Index parts = larger(
      splittable
          ? smaller(split_count(natural_tasks, matrices.slices * matrices.depth), plan.pieces())
          : 1,
      fewest_parts(kernel.sum_type, plan.pieces(), plan.blocking.depth));

  Index width = plan.blocking.columns;
  // If K has several pieces, B is packed again for each block of rows, whose sums are kept from one
  // piece to the next.
  Index height = even_piece(
      matrices.rows,
      plan.pieces() > 1 ? smaller(tuning.chunked_task_sums / width, tuning.chunked_task_rows)
                        : tuning.task_rows,
      kernel.rows);
  const auto tasks = [&] {
    return parts * matrices.batches * ceil_div(matrices.rows, height) *
           ceil_div(matrices.columns, width);
  };
  while (tasks() < threads.wanted_tasks()) {
    // Splitting M makes each thread pack the same B, so N is split first unless M is large.
    const bool narrower = width > larger(kernel.columns, tuning.min_task_columns);
    const bool shorter = height > tuning.min_task_tiles * kernel.rows;
    const Index share = plan.pieces() > 1 ? height : matrices.rows / threads.count;
    if (narrower && (share < tuning.rows_per_column * width || !shorter)) {
      width = round_up(width / 2, kernel.columns);
    } else if (shorter) {
      height = round_up(height / 2, kernel.rows);
    } else {
      break;
    }
  }

  const Index result_rows = matrices.problem.result.elements() / matrices.columns;
  const SplitOutput split(*plan.isa.routines, output, parts, result_rows, matrices.columns,
                          kernel.sum_type);
  run_tasks(threads, tasks(), [&](TaskQueue& queue) {
    Worker worker(plan, split.target());
    while (const auto index = queue.next()) {
      Digits digits(*index);
      Task task;
      task.rows = take_block(digits, matrices.rows, height);
      task.columns = take_block(digits, matrices.columns, width);
      task.batch = digits.take(matrices.batches);
      const Index part = digits.rest();
      task.pieces = {plan.pieces() * part / parts, plan.pieces() * (part + 1) / parts};
      task.first_row = split.first_row(part);
      worker.run(task);
    }
  });
  split.combine(threads);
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
  (plan.in_place ? multiply_in_place : multiply_packed)(plan, output, threads.for_work(work));
}

std::string kernel_name(const Matmul& problem) {
  const MatmulPlan plan(problem);
  return plan.in_place ? "matrix-vector" : plan.kernel.name;
}

}  // namespace xdnn::cpu
