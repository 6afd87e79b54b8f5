// How a norm is cut into tasks, and a task into blocks of rows. It decides the order of additions,
// so it depends on the shapes alone.
//
// The axes before the normalised ones are either the scale's too, or the scale repeats along them.
// The innermost of the scale's make up a period: neighbouring rows of x go with neighbouring rows
// of the scale. A task takes some rows of one period through some of their repeats.
#pragma once

#include <algorithm>

#include "common/problems/norm.h"
#include "cpu/kernels/contracts/norm.h"
#include "cpu/norm/task_count.h"
#include "cpu/runtime/index_map.h"

namespace xdnn::cpu {

struct NormTask {
  Index piece;  // If rows are split between tasks.
  Interval columns, scale_rows, repeats;
  Index part;       // Which share of all repeats it has.
  Index first_row;  // Of x, in repeat 0.
};

class NormPartition {
 public:
  // x must not be empty.
  NormPartition(const Norm& problem, const Tuning& tuning)
      : columns(problem.x.elements(problem.first_axis())),
        rows(problem.x.elements() / columns),
        scale_rows(problem.scale.elements() / columns),
        pieces(ceil_div(columns, tuning.norm_piece_columns)) {
    const Index part_rows = problem.backward ? tuning.norm_gradient_part_rows : 1;
    const bool few_rows = rows < part_rows * tuning.norm_few_tasks;
    splits_rows =
        columns > (few_rows ? tuning.norm_unsplit_columns : tuning.norm_whole_row_columns);

    const Array &x = problem.x, &scale = problem.scale;
    int axis = problem.first_axis();
    for (; axis > 0 && scale.shape[axis - 1] == x.shape[axis - 1]; --axis)
      period_ *= x.shape[axis - 1];
    Dimensions repeated(axis);
    for (int i = 0; i < axis; ++i) repeated[i] = scale.shape[i] == 1 ? x.shape[i] : 1;
    for (int i = axis; i > 0 && scale.shape[i - 1] == 1; --i) run_ *= x.shape[i - 1];
    const auto row_stride = [&](int i) { return x.stride(i) / columns; };
    period_rows_ = IndexMap(scale.shape, 0, axis, row_stride);
    repeat_rows_ = IndexMap(repeated, 0, axis, row_stride);

    const Index width = splits_rows ? columns / pieces : columns;
    const Index fitting = std::clamp<Index>(tuning.norm_block_elements / width, 1, kMaxBlockRows);
    const Index block_rows = splits_rows ? 1 : power_of_two_up_to(fitting);
    tile_ = even_piece(period_, block_rows);
    block_repeats_ = tile_ == period_ ? block_rows / period_ : 1;

    tasks_in_part_ = (splits_rows ? pieces : 1) * ceil_div(period_, tile_) * (scale_rows / period_);
    const Index repeats = rows / scale_rows;
    const Index elements =
        problem.backward ? tuning.norm_task_elements : tuning.norm_forward_task_elements;
    const Index fewest_repeats = larger(ceil_div(elements, tile_ * width), part_rows);
    const Index wanted = problem.backward ? tasks_with_sums(tuning, rows) : tuning.norm_tasks;
    parts = power_of_two_up_to(smaller(wanted / tasks_in_part_, repeats / fewest_repeats));
  }

  const Index columns, rows, scale_rows;
  const Index pieces;  // A row's statistics are put together from those of so many.
  bool splits_rows;    // Whether a task has one piece of its rows, or all.
  Index parts;

  Index tasks() const { return tasks_in_part_ * parts; }

  // The pieces are about equal, and start at multiples of a cache line.
  Interval piece(Index index) const {
    constexpr Index kStep = 32;
    const Index steps = columns / kStep;
    const auto start = [&](Index i) { return (steps / pieces * i + smaller(i, steps % pieces)); };
    return {start(index) * kStep, index + 1 == pieces ? columns : start(index + 1) * kStep};
  }

  NormTask task(Index index) const {
    Digits digits(index);
    const Index piece_index = digits.take(splits_rows ? pieces : 1);
    const Interval tile = take_block(digits, period_, tile_);
    const Index part = digits.take(parts), first_scale_row = digits.rest() * period_;
    return {piece_index,
            splits_rows ? piece(piece_index) : Interval{0, columns},
            {first_scale_row + tile.first, first_scale_row + tile.end},
            share({0, rows / scale_rows}, part, parts),
            part,
            period_rows_(digits.rest()) + tile.first};
  }

  // Calls `visit(rows, next)` for each block, which is contiguous in x. `next` is the index in x of
  // the element at which the same thread will probably start after it.
  template <class Visit>
  void for_blocks(const NormTask& task, Visit visit) const {
    Index row = task.first_row + repeat_rows_(task.repeats.first);
    const Index first_row = row;
    Index rest_of_run = run_ - task.repeats.first % run_;
    for (Index repeat = task.repeats.first; repeat < task.repeats.end;) {
      const Index count = smaller(smaller(block_repeats_, rest_of_run), task.repeats.end - repeat);
      const Interval block = {row, row + count * task.scale_rows.size()};
      repeat += count, rest_of_run -= count, row += count * period_;
      if (rest_of_run == 0) rest_of_run = run_, row = task.first_row + repeat_rows_(repeat);
      visit(block, repeat < task.repeats.end ? row * columns + task.columns.first
                   : splits_rows             ? first_row * columns + task.columns.end
                                             : block.end * columns);
    }
  }

 private:
  Index period_ = 1;
  Index run_ = 1;        // So many repeats follow each other in x.
  Index tile_;           // The rows of a period that one task takes.
  Index block_repeats_;  // The most in one block.
  Index tasks_in_part_;
  IndexMap period_rows_, repeat_rows_;  // The first row of each period, and of each repeat.
};

}  // namespace xdnn::cpu
