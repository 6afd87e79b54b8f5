// A task is one line of outputs, so threads share out the rows as in the layers around the pool.
#include "cpu/isa/isa.h"
#include "cpu/operations.h"
#include "cpu/runtime/index_map.h"

namespace xdnn::cpu {
namespace {

// The positions of x in an output's window.
Interval reach(const MaxPool::Axis& axis, Index output) {
  const Index first = output * axis.stride - axis.padding;
  return {larger(first, 0), smaller(first + axis.window, axis.input)};
}

}  // namespace

void run(const MaxPool& problem, const Threads& threads) {
  const Isa& isa = current_isa();
  const MaxPool::Axis &height = problem.height, &width = problem.width;
  const Array &x = problem.x, &result = problem.result;
  const Index bytes = x.shape.back() * size_of(x.type), row_stride = width.input * bytes;
  const Index lines = result.bytes() / (width.output * bytes);
  const double work = isa.tuning->work_per_result * double(x.elements());
  run_tasks(threads.for_work(work), lines, [&](TaskQueue& queue) {
    while (const auto line = queue.next()) {
      const Interval rows = reach(height, *line % height.output);
      const Byte* first = x.data + (*line / height.output * height.input + rows.first) * row_stride;
      for (Index output = 0; output < width.output; ++output) {
        const Interval pixels = reach(width, output);
        isa.routines->pool_maximum(
            result.data + (*line * width.output + output) * bytes,
            {first + pixels.first * bytes, rows.size(), row_stride, pixels.size(), bytes, x.type});
      }
    }
  });
}

std::string kernel_name(const MaxPool&) { return "max-pool"; }

}  // namespace xdnn::cpu
