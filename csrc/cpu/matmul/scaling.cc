#include "cpu/matmul/scaling.h"

#include "cpu/gemm/output.h"
#include "cpu/isa/isa.h"

namespace xdnn::cpu {

bool only_scales(const Matmul& problem) {
  const auto in_f32 = [](DType type) { return is_float(type) && type != DType::kF64; };
  bool in_order = problem.lhs.shape == problem.result.shape;
  for (int i = 0; in_order && i < problem.result.rank(); ++i) in_order = problem.axes[i].lhs == i;
  return in_order && problem.result.rank() > 0 && problem.rhs.rank() == 0 &&
         in_f32(problem.lhs.type) && in_f32(problem.rhs.type) && !problem.lhs.zero_point.data &&
         !problem.rhs.zero_point.data;
}

void scale(const Matmul& problem, const Threads& threads) {
  const Routines& routines = *current_isa().routines;
  const Output output(routines, problem, problem.result.rank() - 1);
  const Index columns = problem.result.shape.back(), rows = problem.result.elements() / columns;
  const Matrix values = {problem.lhs.data, problem.lhs.type, columns, 1};
  const Index width = even_piece(columns, 256, kMaxVectorBytes / 4), height = 4096 / width;
  const Index stride = round_up(4 * width, kMaxVectorBytes), band = 16 * height;
  float factor;
  routines.convert({reinterpret_cast<Byte*>(&factor), 0}, DType::kF32,
                   {problem.rhs.data, problem.rhs.type, 0, 1}, 1, 1);
  const Index tasks = ceil_div(rows, band) * ceil_div(columns, width);
  run_tasks(threads.for_work(16.0 * double(rows * columns)), tasks, [&](TaskQueue& queue) {
    Scratch memory;
    const Rows sums = {memory.reserve(height * stride), stride};
    while (const auto index = queue.next()) {
      Digits digits(*index);
      const Interval n = take_block(digits, columns, width), m = take_block(digits, rows, band);
      for (Index row = m.first; row < m.end; row += height) {
        const Index count = smaller(m.end - row, height);
        routines.convert(sums, DType::kF32, values.at(row, n.first), count, n.size());
        for (Index i = 0; factor != 1 && i < count; ++i) {
          for (float& value : std::span(reinterpret_cast<float*>(sums[i]), n.size()))
            value *= factor;
        }
        output.finish(sums, DType::kF32, count, n.size(), row, 1, n.first);
      }
    }
  });
}

}  // namespace xdnn::cpu
