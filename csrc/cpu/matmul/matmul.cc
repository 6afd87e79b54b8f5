// Matrix products. A task packs a block of B into the second-level cache and passes rows of A by
// it; a product with very few rows reads B in place.
#include <algorithm>
#include <cstring>

#include "cpu/gemm/kernel_choice.h"
#include "cpu/gemm/multiplier.h"
#include "cpu/matmul/matrices.h"
#include "cpu/operations.h"

namespace xdnn::cpu {
namespace {

struct Plan {
  explicit Plan(const Matmul& problem)
      : matrices(problem),
        isa(current_isa()),
        tuning(*isa.tuning),
        kernel(choose_microkernel(
            isa, matrices.problem,
            {matrices.slices * matrices.depth, matrices.columns, matrices.depth})),
        blocking(Blocking::of(tuning, kernel, matrices.depth, matrices.columns)),
        chunks(larger(ceil_div(matrices.depth, blocking.depth), 1)) {
    const Matrix b = matrices.b(0, 0);
    const bool packing_pays = kernel.row_run > 1 || kernel.a_type == DType::kU8;
    const Index passes = smaller(matrices.depth, matrices.columns) < tuning.matvec_small_side ? 1
                         : packing_pays ? tuning.matvec_passes_with_vnni_or_amx
                                        : tuning.matvec_passes;
    in_place = matrices.rows <= passes * kMatvecRows && matrices.depth > 0 &&
               kernel.sum_type != DType::kF64 && (b.row_stride == 1 || b.column_stride == 1);
  }

  Index pieces() const { return matrices.slices * chunks; }

  const Matrices matrices;
  const Isa& isa;
  const Tuning& tuning;
  const Microkernel& kernel;
  const Blocking blocking;
  const Index chunks;  // In the K of one slice.
  bool in_place;
};

struct Task {
  Index batch;
  Interval rows, columns, pieces;
  Index first_row;  // Added to the result's rows.
};

class Worker {
 public:
  Worker(const Plan& plan, const Output& output)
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

  const Plan& plan_;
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

// The longest K for one call of the kernel on a column-major B. Each lane then adds up at most one
// segment.
Index dot_depth(const Isa& isa) {
  return smaller(kLongestSegment * isa.routines->vector_bytes / 4, kMatvecDepth);
}

Index fewest_parts_in_place(const Plan& plan, bool by_rows) {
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

void multiply_in_place(const Plan& plan, const Output& output, const Threads& threads) {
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

void multiply_packed(const Plan& plan, const Output& output, const Threads& threads) {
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
  const Plan plan(problem);
  const Matrices& matrices = plan.matrices;
  const Output output(*plan.isa.routines, matrices.problem, matrices.column_axis);
  const double work =
      double(problem.result.elements()) *
          (double(matrices.slices * matrices.depth) + plan.tuning.work_per_result) +
      plan.tuning.work_per_input * double(problem.lhs.elements() + problem.rhs.elements());
  (plan.in_place ? multiply_in_place : multiply_packed)(plan, output, threads.for_work(work));
}

std::string kernel_name(const Matmul& problem) {
  const Plan plan(problem);
  return plan.in_place ? "matrix-vector" : plan.kernel.name;
}

}  // namespace xdnn::cpu
