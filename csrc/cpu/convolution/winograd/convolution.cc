// Winograd's forward pass and data gradient. Each point has one matrix product, in which the rows
// of A are the transformed tiles and B is the transformed weights. Both are transformed one chunk
// of K at a time, just before they are used.
#include <cmath>

#include "cpu/convolution/filters.h"
#include "cpu/convolution/winograd/operations.h"
#include "cpu/convolution/winograd/patches.h"
#include "cpu/gemm/multiplier.h"

namespace xdnn::cpu::winograd {
namespace {

// A block of tiles by a block of columns.
struct Task {
  Index set, group;
  Interval tiles, columns;
};

// Which operand a thread keeps, transformed, for its next tasks. Those then move along the other
// operand.
enum class Held { kNothing, kTiles, kWeights };

struct Plan {
  Plan(const Convolution& problem, const Tiling& tiling, const Isa& isa, const Microkernel& kernel,
       const Threads& threads)
      : tiling(tiling),
        isa(isa),
        kernel(kernel),
        transforms(isa.transforms(tiling.size(), tiling.rank(), problem.lhs.type)),
        filters(problem),
        groups(problem.groups),
        depth(tiling.other_taps() * filters.fan_in),
        chunk_depth(even_piece(depth, isa.tuning->winograd_chunk[tiling.rank() - 1], kMaxLanes)),
        tiles{filters.images * tiling.tiles_per_image(), 0},
        columns{filters.fan_out, 0} {
    choose_blocks();
    share_out(filters.sets * groups, tiles, kernel.rows, columns, kernel, threads);
    if ((held == Held::kTiles ? columns : tiles).blocks() == 1) held = Held::kNothing;
  }

  // A line is a row of A (a tile) or a column of B. The operand with fewer lines is held, if enough
  // of them fit.
  void choose_blocks() {
    const Tuning& tuning = *isa.tuning;
    const Index value_bytes = tiling.points() * 4;
    const Index lines =
        smaller(tuning.winograd_held_bytes / (depth * value_bytes), tuning.winograd_max_held_lines);
    const auto cut = [](Side& side, Index limit, Index step) {
      return side.block = even_piece(side.total, limit, step);
    };
    // A chunk of the moving operand shares the cache with the sums, if that is large enough.
    const auto moving = [&](Index held_lines) {
      return larger(cache_bytes() / 2 / ((chunk_depth + held_lines) * value_bytes),
                    tuning.winograd_min_moving_lines);
    };
    if (columns.total <= tiles.total &&
        lines >= larger(kernel.columns, tuning.winograd_min_held_lines)) {
      held = Held::kWeights;
      cut(tiles, moving(cut(columns, lines, kernel.columns)), kernel.rows);
    } else if (lines >= smaller(tiles.total, tuning.winograd_min_held_lines)) {
      held = Held::kTiles;
      cut(columns, moving(cut(tiles, lines, 1)), kernel.columns);
    } else {
      cut(tiles, tuning.winograd_unheld_lines, kernel.rows);
      cut(columns, tuning.winograd_unheld_lines, kernel.columns);
    }
  }

  Index tasks() const { return filters.sets * groups * tiles.blocks() * columns.blocks(); }

  Task task(Index index) const {
    Digits digits(index);
    Task task;
    if (held == Held::kWeights) task.tiles = take_block(digits, tiles.total, tiles.block);
    task.columns = take_block(digits, columns.total, columns.block);
    if (held != Held::kWeights) task.tiles = take_block(digits, tiles.total, tiles.block);
    task.group = digits.take(groups);
    task.set = digits.rest();
    const Index first = task.set * tiles.total;
    task.tiles = {first + task.tiles.first, first + task.tiles.end};
    return task;
  }

  Index chunks() const { return ceil_div(depth, chunk_depth); }
  Interval chunk(Index index) const {
    return {index * chunk_depth, smaller((index + 1) * chunk_depth, depth)};
  }

  const Tiling& tiling;
  const Isa& isa;
  const Microkernel& kernel;
  const Transforms transforms;
  const Filters filters;
  const Index groups, depth, chunk_depth;
  Side tiles, columns;  // Of one set of weights and one group.
  Held held = Held::kNothing;
};

class Worker {
 public:
  Worker(const Plan& plan, const Images& images, const Output& output)
      : plan_(plan),
        tiling_(plan.tiling),
        output_(output),
        patches_(plan.isa, tiling_, images, Patches::Reads::kInputs, plan.filters.fan_in),
        packer_(*plan.isa.routines),
        multiplier_(plan.kernel) {}

  void run(const Task& task) {
    const bool same_group = task.set == task_.set && task.group == task_.group;
    const bool ready = same_group && (plan_.held == Held::kWeights ? task.columns == task_.columns
                                                                   : task.tiles == task_.tiles);
    task_ = task;
    patches_.select(task.tiles);
    const PointMatrices sums = multiply(ready);
    for (Index tile = 0; tile < task.tiles.size(); ++tile) {
      deliver(tile, sums.points(tile));
    }
  }

 private:
  // If `ready`, the previous task left the held operand that this one needs.
  PointMatrices multiply(bool ready) {
    const Index points = tiling_.points(), tiles = task_.tiles.size();
    const bool holds_tiles = plan_.held == Held::kTiles,
               holds_weights = plan_.held == Held::kWeights;
    PointMatrices sums(points, tiles, task_.columns.size());
    sums.data = sums_.reserve(sums.bytes);
    PointMatrices a(points, tiles, plan_.chunk_depth + patches_.spill());
    const Index b_stride = spread_stride(panels({0, plan_.chunk_depth}).bytes());
    const Index b_bytes = points * b_stride;
    a.data = inputs_.reserve((holds_tiles ? plan_.chunks() : 1) * a.bytes);
    Rows weights = {weights_.reserve((holds_weights ? plan_.chunks() : 1) * b_bytes), b_stride};
    starts_.resize(tiles);
    for (Index tile = 0; tile < tiles; ++tile) starts_[tile] = tile * a.row_stride;

    for (Index index = 0; index < plan_.chunks(); ++index) {
      const Interval chunk = plan_.chunk(index);
      if (!ready || !holds_tiles) patches_.transform(task_.group, chunk, a);
      if (!ready || !holds_weights) transform_weights(chunk, weights);
      Panels b = panels(chunk);
      const Block all = {0, 0, chunk.size()};
      for (Index point = 0; point < points; ++point) {
        b.data = weights[point];
        multiplier_.multiply({a.matrix(point).data, starts_}, b, {&all, 1}, sums.matrix(point),
                             index > 0);
      }
      if (holds_tiles) a.data += a.bytes;
      if (holds_weights) weights.data += b_bytes;
    }
    return sums;
  }

  Panels panels(Interval chunk) const { return {plan_.kernel, chunk.size(), task_.columns.size()}; }

  // Returns a row for each tap, which holds its panels.
  Rows pack_taps(Interval chunk) {
    Panels b = panels(chunk);
    const Index stride = spread_stride(b.bytes());
    const Rows taps = {taps_.reserve(tiling_.taps() * stride), stride};
    for (Index tap = 0; tap < tiling_.taps(); ++tap) {
      b.data = taps[tap];
      for_other_taps(chunk, plan_.filters.fan_in, [&](Index other, Interval channels, Index k) {
        const Matrix w =
            plan_.filters.matrix(task_.set, tiling_.weight_tap(other, tap), task_.group);
        packer_.pack(b, DType::kF32, k, w.at(channels.first, task_.columns.first), channels.size());
      });
    }
    return taps;
  }

  void transform_weights(Interval chunk, Rows to) {
    const Rows taps = pack_taps(chunk);
    const Byte* rows[kWinogradTaps * kWinogradTaps];
    for (Index tap = 0; tap < tiling_.taps(); ++tap) rows[tap] = taps[tap];
    plan_.transforms.taps(rows, 0, panels(chunk).bytes() / 4, to);
  }

  // Takes one tile's sums to the output.
  void deliver(Index tile, Rows points) {
    const Index columns = task_.columns.size(), stride = spread_stride(columns * 4);
    const Index column = task_.group * plan_.filters.fan_out + task_.columns.first;
    const Index index = task_.tiles.first + tile, per_image = tiling_.tiles_per_image();
    const Index first_row = index / per_image * tiling_.pixels_per_image();
    const bool in_place =
        output_.takes_directly(DType::kF32) && columns % plan_.kernel.column_step == 0;
    const Rows staged = {outputs_.reserve(tiling_.outputs() * stride), stride};
    Index rows[kMaxWinogradOutputs], count = 0;
    Byte *targets[kMaxWinogradOutputs], *real[kMaxWinogradOutputs];
    tiling_.list_outputs(index % per_image, rows);
    for (Index i = 0; i < tiling_.outputs(); ++i) {
      targets[i] = staged[i];
      if (rows[i] == kNoRow) continue;
      rows[count] = first_row + rows[i];
      if (in_place) targets[i] = output_.rows()[rows[count]] + column * 4;
      real[count++] = targets[i];
    }
    if (!plan_.transforms.outputs(points, columns, targets)) repair(tile, targets);
    if (!in_place) output_.finish({real, rows, count, DType::kF32, column, columns});
  }

  // The transforms spread NaN over a tile and turn Inf into NaN, so such a tile is summed again
  // directly. Only its outputs that are not finite are replaced. Otherwise the bits of a finite one
  // would depend on which columns share its task.
  void repair(Index tile, Byte* const* targets) {
    const Index size = tiling_.size(), columns = task_.columns.size();
    const Index pixel_stride = plan_.chunk_depth * 4, stride = spread_stride(columns * 4);
    const Rows patch = {patch_.reserve(tiling_.points() * pixel_stride), pixel_stride};
    const Rows sums = {direct_.reserve(tiling_.outputs() * stride), stride};
    const auto offset = [&](Index i, Index width) {
      return (i / width * (size + 2) + i % width) * pixel_stride;
    };
    starts_.resize(tiling_.outputs());
    for (Index i = 0; i < tiling_.outputs(); ++i) starts_[i] = offset(i, size);
    for (Index index = 0; index < plan_.chunks(); ++index) {
      const Interval chunk = plan_.chunk(index);
      patches_.copy(tile, task_.group, chunk, patch);
      const Rows taps = pack_taps(chunk);
      Block blocks[kWinogradTaps * kWinogradTaps];
      for (Index tap = 0; tap < tiling_.taps(); ++tap)
        blocks[tap] = {offset(tap, kWinogradTaps), tap * taps.stride, chunk.size()};
      Panels b = panels(chunk);
      b.data = taps.data;
      multiplier_.multiply({patch.data, starts_}, b, std::span(blocks, tiling_.taps()), sums,
                           index > 0);
    }
    for (Index i = 0; i < tiling_.outputs(); ++i) {
      auto* values = reinterpret_cast<float*>(targets[i]);
      for (Index n = 0; n < columns; ++n) {
        if (!std::isfinite(values[n])) values[n] = reinterpret_cast<const float*>(sums[i])[n];
      }
    }
  }

  const Plan& plan_;
  const Tiling& tiling_;
  const Output& output_;
  Patches patches_;
  Packer packer_;
  Multiplier multiplier_;
  Task task_ = {-1, -1, {}, {}};
  Scratch inputs_, taps_, weights_, sums_, outputs_, patch_, direct_;
  std::vector<Index> starts_;
};

}  // namespace

void convolve(const Convolution& problem, const Tiling& tiling, const Isa& isa,
              const Microkernel& kernel, const Threads& threads) {
  const Plan plan(problem, tiling, isa, kernel, threads);
  const Images images(problem, problem.lhs);
  const Output output(*isa.routines, problem, problem.result.rank() - 1);
  run_tasks(threads, plan.tasks(), [&](TaskQueue& queue) {
    Worker worker(plan, images, output);
    while (const auto index = queue.next()) worker.run(plan.task(*index));
  });
}

}  // namespace xdnn::cpu::winograd
