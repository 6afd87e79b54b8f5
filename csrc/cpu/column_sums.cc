// Sums along neighbouring axes. x is a stack of matrices, whose rows are the summed axes.
#include <algorithm>

#include "cpu/gemm/output.h"
#include "cpu/isa/isa.h"
#include "cpu/operations.h"

namespace xdnn::cpu {
namespace {

// A task's sums stay in the first-level cache.
constexpr Index kMostColumns = 1024, kFewestColumns = 128;
// Shapes alone decide how a sum is cut into parts, so that its bits do not depend on the threads.
constexpr Index kWantedTasks = 64, kFewestRows = 64;

}  // namespace

void run(const ColumnSums& problem, const Threads& threads) {
  const Isa& isa = current_isa();
  const Array &x = problem.x, &result = problem.result;
  const Index columns = result.elements(problem.first_axis), matrices = result.elements() / columns;
  const Index rows = x.elements(problem.first_axis) / columns;
  const Index widest = matrices * ceil_div(columns, kMostColumns);
  const Index parts = larger(smaller(kWantedTasks / widest, rows / kFewestRows), 1);
  const Index for_all_threads = larger(matrices * parts * columns / threads.count, kFewestColumns);
  const Index width =
      even_piece(columns, smaller(for_all_threads, kMostColumns), kMaxVectorBytes / 4);
  const Index blocks = matrices * ceil_div(columns, width);

  const Output output(*isa.routines, problem, problem.first_axis);
  const SplitOutput split(*isa.routines, output, parts, matrices, columns, DType::kF32);
  const double scale = 1 / double(problem.divisor);
  const double work = isa.tuning->work_per_result * double(x.elements() + result.elements());
  run_tasks(threads.for_work(work), blocks * parts, [&](TaskQueue& queue) {
    Scratch wide_memory, narrow_memory;
    auto* sums = reinterpret_cast<double*>(wide_memory.reserve(8 * width));
    const Rows narrow = {narrow_memory.reserve(4 * width), 4 * width};
    while (const auto index = queue.next()) {
      Digits digits(*index);
      const Interval n = take_block(digits, columns, width);
      const Index part = digits.take(parts), matrix = digits.rest();
      const Interval m = share({0, rows}, part, parts);
      const Index offset = ((matrix * rows + m.first) * columns + n.first) * size_of(x.type);
      std::fill_n(sums, width, 0.0);
      if (m.size() > 0) {
        isa.routines->add_rows(sums, {x.data + offset, x.type, columns, 1},
                               problem.y.data ? problem.y.data + offset : nullptr, m.size(),
                               n.size());
      }
      std::transform(sums, sums + n.size(), reinterpret_cast<float*>(narrow.data),
                     [&](double sum) { return float(sum * scale); });
      split.target().finish(narrow, DType::kF32, 1, n.size(), split.first_row(part) + matrix, 1,
                            n.first);
    }
  });
  split.combine(threads);
}

std::string kernel_name(const ColumnSums&) { return "column sums"; }

}  // namespace xdnn::cpu
