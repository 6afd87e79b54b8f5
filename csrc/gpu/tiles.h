// The tile loop. A work-group owns a tile of a product, and walks along the depth: it copies a
// panel of each factor to local memory, and lets a leaf multiply the two.
//
// Tables in local memory say where each row, column and step in depth lies, so one loader serves
// matrices in any order and all three passes of a convolution. It gives values less their zero
// point, and 0 for padding and beyond each edge of both panels, so no NaN is spread.
//
// A leaf has:
//   kThreads, kRows, kColumns, kDepth   the work-group and its tile; the sizes are multiples of 4
//   Sum                                 float or int32_t
//   Memory                              its local memory, whose panels `lhs` and `rhs` have
//                                       `put(line, k, value)`; a line is a row or a column
//   Leaf(item, memory, lines, operands) starts the sums at 0
//   multiply()                          adds the panels' product
//   drain(store)                        calls `store(row, column, four sums)` over the tile
#pragma once

#include "gpu/kernels.h"

namespace xdnn::gpu {

// A position that fails every test against a limit, alone or added to another.
inline constexpr Index kOutside = -(Index{1} << 60);

// What one index adds to the offset and the position of a factor's element.
struct Reach {
  Index offset, position[kSpatialAxes];
};

struct Line : Reach {
  Index result;
  float zero;
};

// How a factor's panel is read: which way neighbouring work-items go, and whether in fours.
struct Walk {
  bool along_depth, quads, padded;
};

struct TileTask {
  Operands operands;
  Digits batch, rows, columns, depth;
  Place origin;
  Index limits[kSpatialAxes];
  Divisor row_tiles, column_tiles, parts;
  Index part_depth;
  Walk lhs_walk, rhs_walk;
  bool result_quads;

  TileTask(const Product& product, const Operands& operands, int tile_rows, int tile_columns,
           int tile_depth, Stream& stream);

  Index groups() const {
    return row_tiles.value() * column_tiles.value() * parts.value() * batch.count;
  }
};

template <class Leaf>
struct TileLoop {
  static constexpr int kThreads = Leaf::kThreads, kSubGroup = sub_group_width<Leaf>();
  static constexpr int kResident = resident_groups<Leaf>();
  static constexpr int kRows = Leaf::kRows, kColumns = Leaf::kColumns, kDepth = Leaf::kDepth;

  struct Memory {
    typename Leaf::Memory leaf;
    Line lines[kRows + kColumns];
    Reach lhs_depth[kDepth], rhs_depth[kDepth];
  };

  TileTask task;

  XDNN_DEVICE void operator()(Item item) const {
    Memory& memory = *item.local<Memory>();
    Index batch = item.group();
    const Index first_column = task.column_tiles.take(batch) * kColumns;
    const Index first_row = task.row_tiles.take(batch) * kRows;
    const Index part = task.parts.take(batch), first = part * task.part_depth;
    const Index end = smaller(first + task.part_depth, task.depth.count);
    const Line *rows = memory.lines, *columns = rows + kRows;

    locate_lines(item, memory, task.batch.at(batch, task.origin), first_row, first_column);
    locate_depth(item, memory, first, end);
    synchronize(item);
    Leaf leaf(item, memory.leaf, memory.lines, task.operands);
    for (Index k = first; k < end; k += kDepth) {
      load_panel<kRows>(item, memory.leaf.lhs, task.operands.lhs, task.lhs_walk, rows,
                        memory.lhs_depth, task.limits[0]);
      load_panel<kColumns>(item, memory.leaf.rhs, task.operands.rhs, task.rhs_walk, columns,
                           memory.rhs_depth, 1);
      synchronize(item);
      locate_depth(item, memory, k + kDepth, end);
      leaf.multiply();
      synchronize(item);
    }

    const int row_count = int(smaller(task.rows.count - first_row, kRows));
    const int column_count = int(smaller(task.columns.count - first_column, kColumns));
    leaf.drain([&](int row, int column, Pack<typename Leaf::Sum, 4> sums) {
      if (row >= row_count || column >= column_count) return;
      task.operands.output.store(
          part, [&](int i) { return rows[row].result + columns[column + i].result; }, sums,
          int(smaller(column_count - column, 4)), task.result_quads);
    });
  }

  static XDNN_DEVICE void synchronize(Item item) {
    if constexpr (kThreads > 1) item.barrier();
  }

  static XDNN_DEVICE Reach lhs_reach(const Place& place, bool real) {
    return {place.lhs, {real ? place.position[0] : kOutside, place.position[1], place.position[2]}};
  }

  static XDNN_DEVICE Reach rhs_reach(const Place& place, bool real) {
    return {place.rhs, {real ? 0 : kOutside, 0, 0}};
  }

  static XDNN_DEVICE float zero_point(const Factor& factor, Index offset, bool real) {
    return factor.zero && real ? float(factor.zero[offset]) : 0;
  }

  XDNN_DEVICE void locate_lines(Item item, Memory& memory, const Place& corner, Index first_row,
                                Index first_column) const {
    for (int i = item.thread(); i < kRows; i += kThreads) {
      const bool real = first_row + i < task.rows.count;
      const Place place = task.rows.at(first_row + i, corner);
      memory.lines[i] = {lhs_reach(place, real), place.result,
                         zero_point(task.operands.lhs, place.lhs_zero, real)};
    }
    for (int i = item.thread(); i < kColumns; i += kThreads) {
      const bool real = first_column + i < task.columns.count;
      const Place place = task.columns.at(first_column + i, corner);
      memory.lines[kRows + i] = {rhs_reach(place, real), place.result - corner.result,
                                 zero_point(task.operands.rhs, place.rhs_zero, real)};
    }
  }

  XDNN_DEVICE void locate_depth(Item item, Memory& memory, Index first, Index end) const {
    for (int i = item.thread(); i < kDepth; i += kThreads) {
      const Place place = task.depth.at(first + i);
      memory.lhs_depth[i] = lhs_reach(place, first + i < end);
      memory.rhs_depth[i] = rhs_reach(place, first + i < end);
    }
  }

  template <int kLines, class Panel>
  XDNN_DEVICE void load_panel(Item item, Panel& panel, const Factor& factor, Walk walk,
                              const Line* lines, const Reach* depth, Index first_limit) const {
    const auto is_real = [&](int line, int k) {
      const auto within = [&](int axis, Index limit) {
        return is_within(lines[line].position[axis] + depth[k].position[axis], limit);
      };
      return within(0, first_limit) &&
             (!walk.padded || (within(1, task.limits[1]) && within(2, task.limits[2])));
    };
    // Copies the four elements from (line, k) on, along the depth or across the lines.
    const auto copy_quad = [&](int line, int k, int line_step, int k_step) {
      Float4 v = {};
      if (is_real(line, k)) {
        v = load4(factor.data, factor.type, lines[line].offset + depth[k].offset);
        if (factor.zero) {
#pragma unroll
          for (int i = 0; i < 4; ++i) v[i] -= lines[line + i * line_step].zero;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) panel.put(line + i * line_step, k + i * k_step, v[i]);
    };

    if (walk.quads && walk.along_depth) {
#pragma unroll 1
      for (unsigned i = 4 * item.thread(); i < kLines * kDepth; i += 4 * kThreads)
        copy_quad(i / kDepth, i % kDepth, 0, 1);
    } else if (walk.quads) {
#pragma unroll 1
      for (unsigned i = 4 * item.thread(); i < kLines * kDepth; i += 4 * kThreads)
        copy_quad(i % kLines, i / kLines, 1, 0);
    } else {
#pragma unroll 1
      for (unsigned i = item.thread(); i < kLines * kDepth; i += kThreads) {
        const int line = walk.along_depth ? i / kDepth : i % kLines;
        const int k = walk.along_depth ? i % kDepth : i / kLines;
        const Index offset = lines[line].offset + depth[k].offset;
        panel.put(line, k,
                  is_real(line, k) ? load(factor.data, factor.type, offset) - lines[line].zero : 0);
      }
    }
  }
};

template <class Leaf>
void run_tiles(const Product& product, const Operands& operands, Stream& stream) {
  const TileTask task(product, operands, Leaf::kRows, Leaf::kColumns, Leaf::kDepth, stream);
  stream.launch(TileLoop<Leaf>{task}, task.groups(), sizeof(typename TileLoop<Leaf>::Memory));
}

// `Leaf::takes(lhs, rhs)` says which types it multiplies.
template <class Leaf>
constexpr TileKernel tile_kernel(const char* name, double speed = 1, Index wanted_groups = 512) {
  return {name,  Leaf::kRows,   Leaf::kColumns, Leaf::kDepth,
          speed, wanted_groups, Leaf::takes,    run_tiles<Leaf>};
}

}  // namespace xdnn::gpu
