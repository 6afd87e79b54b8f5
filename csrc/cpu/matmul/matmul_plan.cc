#include "cpu/matmul/matmul_plan.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "cpu/gemm/output.h"
#include "cpu/gemm/teams.h"

namespace xdnn::cpu {

MatmulPlan::MatmulPlan(const Matmul& problem)
    : matrices(problem),
      isa(current_isa()),
      tuning(*isa.tuning),
      kernel(
          choose_microkernel(isa, matrices.problem,
                             {matrices.slices * matrices.depth, matrices.columns, matrices.depth})),
      corrects_sums(needs_column_sums(kernel, matrices.problem)),
      transposes_a(matrices.a(0, 0).column_stride > 1) {
  // Packed weights can be cut into narrow blocks at no cost, so K need not be split.
  const bool is_packed = problem.packed_rhs.data;
  const Index wanted = is_packed ? 1 : wanted_parts();
  const Index part_depth = ceil_div(matrices.depth, ceil_div(wanted, larger(matrices.slices, 1)));
  const Index fewest_columns =
      transposes_a
          ? tuning.min_transposing_columns
          : smaller(round_up(matrices.columns, kernel.column_step), tuning.min_packed_columns);
  blocking = Blocking::of(tuning, kernel, part_depth, matrices.columns, fewest_columns, is_packed);
  chunks = larger(ceil_div(matrices.depth, blocking.depth), 1);
  parts =
      larger(smaller(wanted, pieces()), fewest_parts(kernel.sum_type, pieces(), blocking.depth));

  const bool has_runs = kernel.row_run > 1;
  band = kernel.rows * (!has_runs      ? tuning.band_tiles
                        : transposes_a ? tuning.band_tiles_with_runs
                                       : 1);

  const Matrix b = matrices.b(0, 0);
  const bool packing_pays = has_runs || kernel.a_type == DType::kU8;
  const Index passes = smaller(matrices.depth, matrices.columns) < tuning.matvec_small_side ? 1
                       : packing_pays ? tuning.matvec_passes_with_vnni_or_amx
                                      : tuning.matvec_passes;
  in_place = !is_packed && matrices.rows <= passes * kMatvecRows && matrices.depth > 0 &&
             kernel.sum_type != DType::kF64 && (b.row_stride == 1 || b.column_stride == 1);
}

Index MatmulPlan::wanted_parts() const {
  if (!is_float(matrices.problem.lhs.type) && !is_float(matrices.problem.rhs.type)) return 1;
  const Index terms = matrices.slices * matrices.depth;
  const Index blocks = matrices.batches * ceil_div(matrices.rows, tuning.split_k_block) *
                       ceil_div(matrices.columns, tuning.split_k_block);
  if (!transposes_a) return split_count(blocks, terms);
  // Threads that share a part pack its operands again and again, in all K sqrt(M N / parts) times
  // a constant. The partial sums cost M N parts. This count makes the two together least.
  const double results = double(matrices.problem.result.elements());
  const double best = tuning.parts_of_a_cube * std::cbrt(double(terms) * double(terms) / results);
  const Index most = smaller(tuning.max_parts / matrices.batches, terms / tuning.min_part_depth);
  return larger(smaller(Index(best), most), 1);
}

Interval MatmulPlan::rows_of(Interval tasks, const TaskShape& shape) const {
  const Index rows = matrices.rows, tiles = ceil_div(rows, kernel.rows);
  // A very short tile takes nearly as long as a whole one, so all tiles share the shortfall.
  const bool spreads = kernel.row_run == 1 && matrices.problem.packed_rhs.data;
  const auto first_row = [&](Index task) {
    const Index row = task * shape.rows;
    return smaller(spreads ? row / kernel.rows * rows / tiles : row, rows);
  };
  return {first_row(tasks.first), first_row(tasks.end)};
}

TaskShape MatmulPlan::divide(const Threads& threads) const {
  if (matrices.problem.packed_rhs.data) return divide_among_teams(threads);
  return pieces() <= parts ? divide_rows_finely(threads) : divide_into_blocks(threads);
}

// Packed weights cost a task nothing while they stay cached, so tasks are short, which evens out
// the threads' loads. Blocks become narrower only if the rows alone give too few tasks.
TaskShape MatmulPlan::divide_among_teams(const Threads& threads) const {
  const Index rows = matrices.rows, depth = larger(matrices.depth, 1);
  const Teams teams = Teams::of(tuning, kernel, ceil_div(threads.count, parts * matrices.batches),
                                rows, depth, depth, matrices.columns);
  Index width = even_piece(teams.columns, blocking.columns, kernel.columns);
  for (;; width = round_up(width / 2, kernel.columns)) {
    const Index blocks = parts * matrices.batches * ceil_div(matrices.columns, width);
    const bool is_cached = stays_cached(tuning, kernel, depth, width);
    const Index shortest =
        is_cached ? tuning.min_task_work / (width * depth) : tuning.min_fetching_rows;
    const Index wanted = is_cached ? threads.wanted_fine_tasks() : threads.wanted_tasks();
    const Index pieces = round_up(ceil_div(wanted, blocks), teams.count);
    const Index height = round_up(larger(ceil_div(rows, pieces), shortest), kernel.rows);
    const TaskShape shape = {even_piece(rows, smaller(height, tuning.task_rows), kernel.rows),
                             width, 1, teams.count};
    if (tasks(shape) >= threads.wanted_tasks() || (is_cached && shortest > kernel.rows) ||
        width <= larger(kernel.columns, tuning.min_task_columns))
      return shape;
  }
}

// Each part is one chunk, so a worker keeps its block of B from task to task, and short tasks cost
// nothing. Narrow blocks make all threads read A more often, and wide ones make more of them pack
// the same B.
TaskShape MatmulPlan::divide_rows_finely(const Threads& threads) const {
  const bool has_runs = kernel.row_run > 1;
  const Index step = transposes_a || has_runs ? band : tuning.min_task_tiles * kernel.rows;
  const Index products = parts * matrices.batches;
  Index width = blocking.columns;
  double least = std::numeric_limits<double>::infinity();
  for (Index tried = width; threads.count > 1;) {
    const Index blocks = products * ceil_div(matrices.columns, tried);
    // A block is packed once for each worker's range that it overlaps. At the end, every worker
    // packs one more to help another, or waits about as long.
    const Index overlaps = blocks + threads.count - std::gcd(blocks, threads.count);
    const Index packed = smaller(overlaps, blocks * ceil_div(matrices.rows, step)) + threads.count;
    const double cost =
        cost_of_a() * double(blocks * matrices.rows) + tuning.packing_cost * double(packed * tried);
    if (cost < least) least = cost, width = tried;
    if (tried <= larger(kernel.columns, tuning.min_task_columns)) break;
    tried = even_piece(matrices.columns, tried - kernel.columns, kernel.columns);
  }
  const Index blocks = products * ceil_div(matrices.columns, width);
  const Index tallest = matrices.rows / ceil_div(threads.wanted_fine_tasks(), blocks);
  const Index height = even_piece(matrices.rows, larger(smaller(tallest, tuning.task_rows), step),
                                  transposes_a || has_runs ? step : kernel.rows);
  // A task that has a block to itself packs it in any case.
  const bool joins_freely = height >= matrices.rows;
  return {height, width, joins_freely ? 1 : ceil_div(joined_rows(tuning, kernel), height)};
}

// Each task packs all its chunks of B, and keeps its sums from one to the next.
TaskShape MatmulPlan::divide_into_blocks(const Threads& threads) const {
  const Index step = transposes_a ? band : kernel.rows;
  const Index tallest =
      smaller(tuning.chunked_task_sums / blocking.columns, tuning.chunked_task_rows);
  TaskShape shape = {even_piece(matrices.rows, tallest, step), blocking.columns};
  while (tasks(shape) < threads.wanted_tasks()) {
    const bool narrower = shape.columns > larger(kernel.columns, tuning.min_task_columns);
    const bool shorter = shape.rows > larger(step, tuning.min_task_tiles * kernel.rows);
    const bool a_costs_less =
        cost_of_a() * double(shape.rows) < tuning.packing_cost * double(shape.columns);
    if (narrower && (a_costs_less || !shorter)) {
      shape.columns = round_up(shape.columns / 2, kernel.columns);
    } else if (shorter) {
      shape.rows = round_up(shape.rows / 2, step);
    } else {
      break;
    }
  }
  return shape;
}

}  // namespace xdnn::cpu
