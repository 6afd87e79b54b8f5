// A chain of steps alone. The epilogue reads x in place, or else a block at a time as f32.
#include "cpu/gemm/output.h"
#include "cpu/isa/isa.h"
#include "cpu/operations.h"

namespace xdnn::cpu {
namespace {

// Rows take in further axes where the steps allow, so that memory is read in long runs.
int first_column_axis(const Elementwise& problem) {
  int axis = int(larger(problem.result.rank() - 1, 0));
  while (axis > 0 && Output::can_merge_columns(problem, axis - 1)) --axis;
  return axis;
}

}  // namespace

void run(const Elementwise& problem, const Threads& threads) {
  const Isa& isa = current_isa();
  const Tuning& tuning = *isa.tuning;
  const int column_axis = first_column_axis(problem);
  Output output(*isa.routines, problem, column_axis);
  const bool in_place = output.read_in_place(problem);
  const Index columns = problem.result.elements(column_axis);
  const Index rows = problem.result.elements() / columns;
  const Matrix x = {problem.x.data, problem.x.type, columns, 1};

  // A task takes consecutive blocks, or one that is as large as those together.
  const Index per_task = in_place ? 1 : tuning.elementwise_task_blocks;
  const Index values = tuning.elementwise_block * tuning.elementwise_task_blocks / per_task;
  const Index widest = in_place ? values : tuning.elementwise_columns;
  const Index width = even_piece(columns, widest, kMaxVectorBytes / 2);
  const Threads some = threads.for_work(tuning.work_per_result * double(rows * columns));
  const Index height = round_up(smaller(values / width, ceil_div(rows, some.wanted_tasks())), 2);
  const Index blocks = ceil_div(rows, height) * ceil_div(columns, width);
  run_tasks(some, ceil_div(blocks, per_task), [&](TaskQueue& queue) {
    Scratch memory;
    const Rows block = {in_place ? nullptr : memory.reserve(height * 4 * width), 4 * width};
    while (const auto task = queue.next()) {
      for (Index index = *task * per_task; index < smaller((*task + 1) * per_task, blocks);
           ++index) {
        Digits digits(index);
        const Interval n = take_block(digits, columns, width);
        const Interval m = take_block(digits, rows, height);
        const Matrix part = x.at(m.first, n.first);
        if (in_place) {
          const Rows given = {const_cast<Byte*>(part.data), columns * size_of(x.type)};
          output.finish(given, x.type, m.size(), n.size(), m.first, 1, n.first);
        } else {
          isa.routines->convert(block, DType::kF32, part, m.size(), n.size());
          output.finish(block, DType::kF32, m.size(), n.size(), m.first, 1, n.first);
        }
      }
    }
  });
}

std::string kernel_name(const Elementwise&) { return "elementwise"; }

}  // namespace xdnn::cpu
