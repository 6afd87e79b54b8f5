// The microkernel, blocks and tasks of a matmul, and whether it packs B.
#pragma once

#include "cpu/gemm/kernel_choice.h"
#include "cpu/gemm/packing.h"
#include "cpu/matmul/matrices.h"
#include "cpu/runtime/threads.h"

namespace xdnn::cpu {

// The block of the result that a task computes, for one part of K.
struct TaskShape {
  Index rows, columns;
  Index fewest_to_join = 1;  // For `TaskQueue::next`.
  Index teams = 1;           // See cpu/gemm/teams.h.
};

// Nothing but `divide` depends on the number of threads, and that changes the order of no sum.
class MatmulPlan {
 public:
  explicit MatmulPlan(const Matmul& problem);

  // A piece is one chunk of K in one slice.
  Index pieces() const { return matrices.slices * chunks; }

  TaskShape divide(const Threads& threads) const;
  Index tasks(const TaskShape& shape) const {
    return parts * matrices.batches * ceil_div(matrices.rows, shape.rows) *
           ceil_div(matrices.columns, shape.columns);
  }
  // The rows of these neighbouring tasks in one block of columns.
  Interval rows_of(Interval tasks, const TaskShape& shape) const;

  const Matrices matrices;
  const Isa& isa;
  const Tuning& tuning;
  const Microkernel& kernel;
  const bool corrects_sums;  // See `needs_column_sums`.
  const bool transposes_a;   // As a weight gradient does.
  Blocking blocking;
  Index chunks;   // In the K of one slice.
  Index parts;    // That K is split into.
  Index band;     // The rows of A that are copied or prefetched at once.
  bool in_place;  // Whether B is read without packing.

 private:
  Index wanted_parts() const;
  double cost_of_a() const { return transposes_a ? tuning.transposing_cost : 1; }
  TaskShape divide_among_teams(const Threads& threads) const;
  TaskShape divide_rows_finely(const Threads& threads) const;
  TaskShape divide_into_blocks(const Threads& threads) const;
};

}  // namespace xdnn::cpu
