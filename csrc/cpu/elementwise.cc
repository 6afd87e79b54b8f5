// A chain of steps alone: each block of x is converted to f32 and handed to the epilogue.
#include "cpu/gemm/output.h"
#include "cpu/isa/isa.h"
#include "cpu/operations.h"

namespace xdnn::cpu {
namespace {

// Short rows would leave vectors part empty, so they take in further axes where the steps allow.
int first_column_axis(const Elementwise& problem, Index wanted_columns) {
  int axis = int(larger(problem.result.rank() - 1, 0));
  while (axis > 0 && problem.result.elements(axis) < wanted_columns &&
         Output::can_merge_columns(problem, axis - 1))
    --axis;
  return axis;
}

}  // namespace

void run(const Elementwise& problem, const Threads& threads) {
  const Isa& isa = current_isa();
  const Tuning& tuning = *isa.tuning;
  const int column_axis = first_column_axis(problem, tuning.elementwise_columns);
  const Output output(*isa.routines, problem, column_axis);
  const Index columns = problem.result.elements(column_axis);
  const Index rows = problem.result.elements() / columns;
  const Matrix x = {problem.x.data, problem.x.type, columns, 1};

  const Index width = even_piece(columns, tuning.elementwise_columns, kMaxVectorBytes / 4);
  const Index height = tuning.elementwise_block / width;
  const Index task_rows = tuning.elementwise_task_blocks * height;
  const Index tasks = ceil_div(rows, task_rows) * ceil_div(columns, width);
  const double work = tuning.work_per_result * double(rows * columns);
  run_tasks(threads.for_work(work), tasks, [&](TaskQueue& queue) {
    Scratch memory;
    const Rows block = {memory.reserve(height * 4 * width), 4 * width};
    while (const auto index = queue.next()) {
      Digits digits(*index);
      const Interval n = take_block(digits, columns, width);
      const Interval m = take_block(digits, rows, task_rows);
      for (Index row = m.first; row < m.end; row += height) {
        const Index count = smaller(m.end - row, height);
        isa.routines->convert(block, DType::kF32, x.at(row, n.first), count, n.size());
        output.finish(block, DType::kF32, count, n.size(), row, 1, n.first);
      }
    }
  });
}

std::string kernel_name(const Elementwise&) { return "elementwise"; }

}  // namespace xdnn::cpu
