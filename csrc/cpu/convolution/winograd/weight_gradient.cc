// Winograd's weight gradient. Each point has one matrix product, whose K runs over the tiles. The
// rows of A are the transformed channels of x, and B is the transformed y. At the end, the sums are
// transformed back to taps.
#include <bit>
#include <cstring>

#include "cpu/convolution/winograd/operations.h"
#include "cpu/convolution/winograd/patches.h"
#include "cpu/gemm/multiplier.h"

namespace xdnn::cpu::winograd {
namespace {

constexpr Index kChunkTiles = 64;
// The inverse transform magnifies the sums' rounding errors, so it is applied after this many
// chunks.
constexpr Index kChunksPerSum = 16;

// A block of the gradient, and the tiles that one task sums it over.
struct Task {
  Interval rows, columns, tiles;  // A row is a channel at one of `other_taps`.
  Index group, first_row;
};

struct Plan {
  Plan(const Convolution& problem, const Tiling& tiling, const Isa& isa, const Microkernel& kernel,
       const Threads& threads)
      : problem(problem),
        tiling(tiling),
        isa(isa),
        kernel(kernel),
        sets(problem.result.elements() / problem.result.elements(problem.outer_rank)),
        tiles(problem.batch * tiling.tiles_per_image()),
        rows{tiling.other_taps() * problem.channels, 0},
        columns{problem.features, 0} {
    const Tuning& tuning = *isa.tuning;
    const Index lines = tuning.winograd_gradient_lines[tiling.rank() - 1];
    rows.block = even_piece(rows.total, lines, kMaxLanes);
    columns.block = even_piece(columns.total, lines, kernel.columns);
    // The parts decide the order of additions, so their number must not depend on the threads.
    // Their sums may take at most as much memory as the operands.
    const Index room =
        (problem.lhs.bytes() + problem.rhs.bytes()) / (problem.result.elements() * 4);
    const Index most =
        smaller(smaller(tuning.winograd_gradient_tasks / tasks(), tiles / kChunkTiles), room);
    parts = Index(std::bit_floor(std::size_t(larger(most, 1))));
    share_out(sets * parts * problem.groups, rows, kMaxLanes, columns, kernel, threads);
  }

  Index tasks() const { return sets * parts * problem.groups * rows.blocks() * columns.blocks(); }

  Task task(Index index, const SplitOutput& split) const {
    Digits digits(index);
    Task task;
    task.columns = take_block(digits, columns.total, columns.block);
    task.rows = take_block(digits, rows.total, rows.block);
    task.group = digits.take(problem.groups);
    const Index part = digits.take(parts), set = digits.rest();
    task.tiles = share({set * tiles, (set + 1) * tiles}, part, parts);
    task.first_row = split.first_row(part) + set * tiling.taps() * rows.total;
    return task;
  }

  const Convolution& problem;
  const Tiling& tiling;
  const Isa& isa;
  const Microkernel& kernel;
  const Index sets, tiles;  // The tiles of one set.
  Side rows, columns;
  Index parts = 1;
};

class Worker {
 public:
  Worker(const Plan& plan, const Images& x, const Images& y, const Output& output)
      : plan_(plan),
        tiling_(plan.tiling),
        output_(output),
        to_taps_(plan.isa.transforms(tiling_.size(), tiling_.rank(), x.type()).tap_gradients),
        x_(plan.isa, tiling_, x, Patches::Reads::kInputs, plan.problem.channels),
        y_(plan.isa, tiling_, y, Patches::Reads::kOutputs, plan.problem.features),
        multiplier_(plan.kernel) {}

  // Returns whether all sums were finite.
  bool run(const Task& task) {
    PointMatrices sums(tiling_.points(), task.rows.size(), task.columns.size());
    sums.data = sums_.reserve(sums.bytes);
    const Index step = even_piece(task.tiles.size(), kChunkTiles);
    const Index chunks = ceil_div(task.tiles.size(), step);
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      const Index first = task.tiles.first + chunk * step;
      multiply(task, {first, smaller(first + step, task.tiles.end)}, sums,
               chunk % kChunksPerSum > 0);
      const Chunk piece = {chunk < kChunksPerSum, chunk + 1 == chunks};
      if ((piece.last || (chunk + 1) % kChunksPerSum == 0) && !deliver(task, sums, piece))
        return false;
    }
    return true;
  }

 private:
  void multiply(const Task& task, Interval tiles, const PointMatrices& sums, bool accumulate) {
    const Index points = tiling_.points(), depth = tiles.size(), rows = task.rows.size();
    PointMatrices x(points, depth, rows + x_.spill()), y(points, depth, task.columns.size());
    x.data = inputs_.reserve(x.bytes);
    y.data = gradients_.reserve(y.bytes);
    x_.select(tiles), y_.select(tiles);
    x_.transform(task.group, task.rows, x);
    y_.transform(task.group, task.columns, y);

    const Index stride = round_up(depth * 4, kMaxVectorBytes);
    const Rows a = {transposed_.reserve(rows * stride), stride};
    starts_.resize(rows);
    for (Index m = 0; m < rows; ++m) starts_[m] = m * stride;
    Panels b(plan_.kernel, depth, task.columns.size());
    b.row_stride = y.row_stride;
    b.panel_stride = plan_.kernel.columns * 4;
    const Block all = {0, 0, depth};
    for (Index point = 0; point < points; ++point) {
      plan_.isa.routines->transpose(a, x.matrix(point).data, x.row_stride, depth, rows, 4);
      b.data = y.matrix(point).data;
      multiplier_.multiply({a.data, starts_}, b, {&all, 1}, sums.matrix(point), accumulate);
    }
  }

  // Transforms the sums back to taps, and adds them to those of the earlier pieces of K.
  bool deliver(const Task& task, const PointMatrices& sums, Chunk piece) {
    const Index taps = tiling_.taps(), columns = task.columns.size(), stride = sums.row_stride;
    const Index channels = plan_.problem.channels;
    const Index column = task.group * plan_.problem.features + task.columns.first;
    const bool whole = piece.first && piece.last;
    const bool in_place =
        whole && output_.takes_directly(DType::kF32) && columns % plan_.kernel.column_step == 0;
    const Rows staged = {taps_.reserve(taps * stride), stride};
    Byte* const totals = whole ? nullptr : totals_.reserve(task.rows.size() * taps * stride);
    bool finite = true;
    for_other_taps(task.rows, channels, [&](Index other, Interval tap_channels, Index m) {
      Index rows[kWinogradTaps * kWinogradTaps];
      Byte* targets[kWinogradTaps * kWinogradTaps];
      for (Index tap = 0; tap < taps; ++tap)
        rows[tap] = task.first_row + tiling_.weight_tap(other, tap) * channels + tap_channels.first;
      for (const Index end = m + tap_channels.size(); m < end; ++m) {
        for (Index tap = 0; tap < taps; ++tap)
          targets[tap] = in_place ? output_.rows()[rows[tap]] + column * 4 : staged[tap];
        finite &= to_taps_(sums.points(m), columns, targets);
        if (!whole) add_up(staged.data, totals + m * taps * stride, taps * stride, piece.first);
        if (piece.last && !in_place)
          output_.finish({targets, rows, taps, DType::kF32, column, columns});
        for (Index tap = 0; tap < taps; ++tap) ++rows[tap];
      }
    });
    return finite;
  }

  // Adds `values` to `totals`, and leaves the result in both.
  static void add_up(Byte* values, Byte* totals, Index bytes, bool first) {
    auto* sums = reinterpret_cast<float*>(values);
    for (Index i = 0; !first && i < bytes / 4; ++i) sums[i] += reinterpret_cast<float*>(totals)[i];
    std::memcpy(totals, values, bytes);
  }

  const Plan& plan_;
  const Tiling& tiling_;
  const Output& output_;
  const FromPoints to_taps_;
  Patches x_, y_;
  Multiplier multiplier_;
  Scratch inputs_, gradients_, transposed_, sums_, taps_, totals_;
  std::vector<Index> starts_;
};

}  // namespace

bool weight_gradient(const Convolution& problem, const Tiling& tiling, const Isa& isa,
                     const Microkernel& kernel, const Threads& threads) {
  const Plan plan(problem, tiling, isa, kernel, threads);
  const Index columns = problem.result.shape.back(), rows = problem.result.elements() / columns;
  const Output output(*isa.routines, problem, problem.result.rank() - 1);
  const SplitOutput split(*isa.routines, output, plan.parts, rows, columns, DType::kF32);
  const Images x(problem, problem.lhs), y(problem, problem.rhs);
  std::atomic<bool> finite = true;
  run_tasks(threads, plan.tasks(), [&](TaskQueue& queue) {
    Worker worker(plan, x, y, split.target());
    while (const auto index = queue.next()) {
      if (finite && !worker.run(plan.task(*index, split))) finite = false;
    }
  });
  if (finite) split.combine(threads);
  return finite;
}

}  // namespace xdnn::cpu::winograd
