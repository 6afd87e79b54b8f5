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
      : m(problem),
        isa(current_isa()),
        tuning(*isa.tuning),
        kernel(choose_microkernel(isa, m.problem, {m.terms * m.depth, m.columns, m.depth})),
        blocking(Blocking::of(tuning, kernel, m.depth, m.columns)),
        chunks(larger(ceil_div(m.depth, blocking.depth), 1)) {
    const Matrix b = m.b(0, 0);
    const bool packing_pays = kernel.row_run > 1 || kernel.a_type == DType::kU8;
    const Index passes = smaller(m.depth, m.columns) < tuning.matvec_small_side ? 1
                         : packing_pays ? tuning.matvec_passes_with_dot_units
                                        : tuning.matvec_passes;
    in_place = m.rows <= passes * kMatvecRows && m.depth > 0 && kernel.sum_type != DType::kF64 &&
               (b.row_stride == 1 || b.column_stride == 1);
  }

  Index pieces() const { return m.terms * chunks; }

  const Matrices m;
  const Isa& isa;
  const Tuning& tuning;
  const Microkernel& kernel;
  const Blocking blocking;
  const Index chunks;  // Of one term's depth.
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
        m_(plan.m),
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
      const Index term = piece / plan_.chunks, k = piece % plan_.chunks * plan_.blocking.depth;
      const Index depth = smaller(m_.depth - k, plan_.blocking.depth);
      const Chunk chunk = {piece == task.pieces.first, piece + 1 == task.pieces.end};
      pack(m_.b(task.batch, term).at(k, task.columns.first), depth, task.columns.size(), chunk);
      const Block all = {0, 0, panels_.depth};
      const Matrix a = m_.a(task.batch, term).at(task.rows.first, k);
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
    const Index first = m_.result_row(task.batch, task.rows.first);
    const Index step = m_.result_row(task.batch, task.rows.first + 1) - first;
    result_rows_.assign(round_up(task.rows.size(), kernel_.row_run), kNoRow);
    for (Index i = 0; i < task.rows.size(); ++i)
      result_rows_[i] = task.first_row + first + i * step;
    if (kernel_.a_type != DType::kU8) return;
    const Matrix a = m_.a(task.batch, 0);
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
  const Matrices& m_;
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

// The most terms that one call of the kernel gets where it reads B's columns: a segment for each
// lane.
Index dot_depth(const Isa& isa) {
  return smaller(kLongestSegment * isa.routines->vector_bytes / 4, kMatvecDepth);
}

Index fewest_parts_in_place(const Plan& plan, bool by_rows) {
  const Matrices& m = plan.m;
  const DType type = plan.kernel.sum_type;
  if (by_rows)
    return fewest_parts(type, m.terms * (m.depth / kMatvecSegment + m.depth % kMatvecSegment),
                        kMatvecSegment);
  return fewest_parts(type, m.terms * ceil_div(m.depth, dot_depth(plan.isa)), kLongestSegment);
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
  const Matrices& m = plan.m;
  const Tuning& tuning = plan.tuning;
  const Routines& routines = *plan.isa.routines;
  const DType type = plan.kernel.sum_type, x_type = type == DType::kI32 ? DType::kI16 : type;
  const bool by_rows = m.b(0, 0).column_stride == 1;
  const Index widest = tuning.matvec_task_sums / smaller(m.rows, kMatvecRows);
  // B is read fastest in long runs of a row, so a large B is split along K and not along N, as long
  // as the partial sums stay much smaller than B.
  const Index column_bytes = m.depth * size_of(m.problem.rhs.type);
  const Index parts = std::max<Index>(
      fewest_parts_in_place(plan, by_rows),
      std::min({by_rows ? tuning.matvec_tasks / (m.batches * ceil_div(m.columns, widest)) : 1,
                column_bytes / (tuning.matvec_part_bytes_per_sum * m.rows),
                column_bytes * m.columns / tuning.matvec_part_bytes}));
  const Index shares =
      ceil_div(by_rows ? threads.count : threads.wanted_tasks(), parts * m.batches);
  const Index width =
      even_piece(m.columns, smaller(round_up(ceil_div(m.columns, shares), 64), widest), 64);
  const Index result_rows = m.problem.result.elements() / m.columns;
  const SplitOutput split(routines, output, parts, result_rows, m.columns, type);
  run_tasks(threads, parts * m.batches * ceil_div(m.columns, width), [&](TaskQueue& queue) {
    Packer packer(routines);
    Scratch x_memory, sum_memory;
    const Index x_stride = spread_stride(4 * smaller(m.depth, kMatvecDepth)),
                sum_stride = spread_stride(4 * width);
    const Rows x = {x_memory.reserve(m.rows * x_stride), x_stride};
    const Rows sums = {sum_memory.reserve(m.rows * sum_stride), sum_stride};
    while (const auto task = queue.next()) {
      Digits digits(*task);
      const Interval n = take_block(digits, m.columns, width);
      const Index batch = digits.take(m.batches), part = digits.rest();
      const Interval own = share({0, m.terms * m.depth}, part, parts);
      std::memset(sums.data, 0, m.rows * sum_stride);
      for (Index term = own.first / m.depth; term * m.depth < own.end; ++term) {
        const Index end = smaller(own.end - term * m.depth, m.depth);
        for (Index k = larger(own.first - term * m.depth, 0); k < end; k += kMatvecDepth) {
          const Index depth = smaller(end - k, kMatvecDepth);
          const Index bytes = depth * size_of(x_type);
          for (Index i = 0; i < m.rows; ++i)
            std::memset(x[i] + bytes, 0, round_up(bytes, kMaxVectorBytes) - bytes);
          packer.gather(x, x_type, m.a(batch, term).at(0, k), m.rows, depth);
          add_products(plan.isa, {x, sums, m.b(batch, term).at(k, n.first), m.rows, depth, n.size(),
                                  type == DType::kI32});
        }
      }
      const Index first = m.result_row(batch, 0);
      split.target().finish(sums, type, m.rows, n.size(), split.first_row(part) + first,
                            m.result_row(batch, 1) - first, n.first);
    }
  });
  split.combine(threads);
}

void multiply_packed(const Plan& plan, const Output& output, const Threads& threads) {
  const Matrices& m = plan.m;
  const Tuning& tuning = plan.tuning;
  const Microkernel& kernel = plan.kernel;
  const Index natural_tasks = m.batches * ceil_div(m.rows, tuning.split_k_block) *
                              ceil_div(m.columns, tuning.split_k_block);
  const bool splittable = is_float(m.problem.lhs.type) || is_float(m.problem.rhs.type);
  const Index parts =
      larger(splittable ? smaller(split_count(natural_tasks, m.terms * m.depth), plan.pieces()) : 1,
             fewest_parts(kernel.sum_type, plan.pieces(), plan.blocking.depth));

  Index width = plan.blocking.columns;
  // Sums in several pieces repack B for each block of rows, and keep the block's sums meanwhile.
  Index height = even_piece(
      m.rows,
      plan.pieces() > 1 ? smaller(tuning.chunked_task_sums / width, tuning.chunked_task_rows)
                        : tuning.task_rows,
      kernel.rows);
  const auto tasks = [&] {
    return parts * m.batches * ceil_div(m.rows, height) * ceil_div(m.columns, width);
  };
  while (tasks() < threads.wanted_tasks()) {
    // Splitting M makes each thread pack the same B, so N is split first unless M is large.
    const bool narrower = width > larger(kernel.columns, tuning.min_task_columns);
    const bool shorter = height > tuning.min_task_tiles * kernel.rows;
    const Index share = plan.pieces() > 1 ? height : m.rows / threads.count;
    if (narrower && (share < tuning.rows_per_column * width || !shorter)) {
      width = round_up(width / 2, kernel.columns);
    } else if (shorter) {
      height = round_up(height / 2, kernel.rows);
    } else {
      break;
    }
  }

  const Index result_rows = m.problem.result.elements() / m.columns;
  const SplitOutput split(*plan.isa.routines, output, parts, result_rows, m.columns,
                          kernel.sum_type);
  run_tasks(threads, tasks(), [&](TaskQueue& queue) {
    Worker worker(plan, split.target());
    while (const auto index = queue.next()) {
      Digits digits(*index);
      Task task;
      task.rows = take_block(digits, m.rows, height);
      task.columns = take_block(digits, m.columns, width);
      task.batch = digits.take(m.batches);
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
  const Matrices& m = plan.m;
  const Output output(*plan.isa.routines, m.problem, m.column_axis);
  // A value that is read or written costs about as much as several multiply-adds.
  const double work = double(problem.result.elements()) * double(m.terms * m.depth + 16) +
                      4.0 * double(problem.lhs.elements() + problem.rhs.elements());
  (plan.in_place ? multiply_in_place : multiply_packed)(plan, output, threads.for_work(work));
}

std::string kernel_name(const Matmul& problem) {
  const Plan plan(problem);
  return plan.in_place ? "matrix-vector" : plan.kernel.name;
}

}  // namespace xdnn::cpu
