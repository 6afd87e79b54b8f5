#include "cpu/matmul/in_place.h"

#include <algorithm>
#include <cstring>

namespace xdnn::cpu {
namespace {

// The longest K for one call of the kernel on a column-major B. Each lane then adds up at most one
// segment.
Index dot_depth(const Isa& isa) {
  return smaller(kLongestSegment * isa.routines->vector_bytes / 4, kMatvecDepth);
}

Index fewest_parts_in_place(const MatmulPlan& plan, bool by_rows) {
  const Matrices& matrices = plan.matrices;
  const DType type = plan.kernel.sum_type;
  if (by_rows)
    return fewest_parts(
        type, matrices.slices * (matrices.depth / kMatvecSegment + matrices.depth % kMatvecSegment),
        kMatvecSegment);
  return fewest_parts(type, matrices.slices * ceil_div(matrices.depth, dot_depth(plan.isa)),
                      kLongestSegment);
}

// The kernel takes only a few rows, so B is cut into blocks that stay cached for all of them.
void add_products(const Isa& isa, const Matvec& all) {
  if (all.integers && isa.byte_matvec && isa.byte_matvec(all)) return;
  const bool by_rows = all.w.column_stride == 1;
  const Index depth = by_rows ? isa.tuning->matvec_row_block : dot_depth(isa);
  const Index width = by_rows ? all.columns : isa.tuning->matvec_column_block;
  for (Index k = 0; k < all.depth; k += depth) {
    for (Index n = 0; n < all.columns; n += width) {
      for (Index m = 0; m < all.rows; m += kMatvecRows) {
        isa.routines->matvec({{all.x[m] + (all.integers ? 2 : 4) * k, all.x.stride},
                              {all.sums[m] + 4 * n, all.sums.stride},
                              all.w.at(k, n),
                              smaller(all.rows - m, kMatvecRows),
                              smaller(all.depth - k, depth),
                              smaller(all.columns - n, width),
                              all.integers});
      }
    }
  }
}

}  // namespace

void multiply_in_place(const MatmulPlan& plan, const Output& output, const Threads& threads) {
  const Matrices& matrices = plan.matrices;
  const Tuning& tuning = plan.tuning;
  const Routines& routines = *plan.isa.routines;
  const DType type = plan.kernel.sum_type, x_type = type == DType::kI32 ? DType::kI16 : type;
  const bool by_rows = matrices.b(0, 0).column_stride == 1;
  const Index widest = tuning.matvec_task_sums / smaller(matrices.rows, kMatvecRows);
  // B is read fastest in long runs of a row, so a large B is split along K and not along N, as long
  // as the partial sums stay much smaller than B.
  const Index column_bytes = matrices.depth * size_of(matrices.problem.rhs.type);
  const Index parts = std::max<Index>(
      fewest_parts_in_place(plan, by_rows),
      std::min({by_rows
                    ? tuning.matvec_tasks / (matrices.batches * ceil_div(matrices.columns, widest))
                    : 1,
                column_bytes / (tuning.matvec_part_bytes_per_sum * matrices.rows),
                column_bytes * matrices.columns / tuning.matvec_part_bytes}));
  const Index shares =
      ceil_div(by_rows ? threads.count : threads.wanted_tasks(), parts * matrices.batches);
  // The byte kernels take a whole vector of columns at a time.
  const Index share_width = round_up(ceil_div(matrices.columns, shares), kMaxVectorBytes);
  const Index width = even_piece(matrices.columns, smaller(share_width, widest), kMaxVectorBytes);
  const Index result_rows = matrices.problem.result.elements() / matrices.columns;
  const SplitOutput split(routines, output, parts, result_rows, matrices.columns, type);
  run_tasks(
      threads, parts * matrices.batches * ceil_div(matrices.columns, width), [&](TaskQueue& queue) {
        Packer packer(routines);
        Scratch x_memory, sum_memory;
        const Index x_stride = spread_stride(4 * smaller(matrices.depth, kMatvecDepth)),
                    sum_stride = spread_stride(4 * width);
        const Rows x = {x_memory.reserve(matrices.rows * x_stride), x_stride};
        const Rows sums = {sum_memory.reserve(matrices.rows * sum_stride), sum_stride};
        while (const auto task = queue.next()) {
          Digits digits(*task);
          const Interval n = take_block(digits, matrices.columns, width);
          const Index batch = digits.take(matrices.batches), part = digits.rest();
          const Interval k_range = share({0, matrices.slices * matrices.depth}, part, parts);
          std::memset(sums.data, 0, matrices.rows * sum_stride);
          for (Index slice = k_range.first / matrices.depth; slice * matrices.depth < k_range.end;
               ++slice) {
            const Index end = smaller(k_range.end - slice * matrices.depth, matrices.depth);
            for (Index k = larger(k_range.first - slice * matrices.depth, 0); k < end;
                 k += kMatvecDepth) {
              const Index depth = smaller(end - k, kMatvecDepth);
              const Index bytes = depth * size_of(x_type);
              for (Index i = 0; i < matrices.rows; ++i)
                std::memset(x[i] + bytes, 0, round_up(bytes, kMaxVectorBytes) - bytes);
              packer.gather(x, x_type, matrices.a(batch, slice).at(0, k), matrices.rows, depth);
              add_products(plan.isa, {x, sums, matrices.b(batch, slice).at(k, n.first),
                                      matrices.rows, depth, n.size(), type == DType::kI32});
            }
          }
          const Index first = matrices.result_row(batch, 0);
          split.target().finish(sums, type, matrices.rows, n.size(), split.first_row(part) + first,
                                matrices.result_row(batch, 1) - first, n.first);
        }
      });
  split.combine(threads);
}

}  // namespace xdnn::cpu
