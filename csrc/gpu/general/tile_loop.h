// The tile loop. A work-group computes one tile of a product. It moves along K: each time it copies
// a panel of each factor to local memory, and lets a microkernel multiply the two.
//
// A microkernel has:
//   kThreads, kRows, kColumns, kDepth   the work-group and its tile; the sizes are multiples of 4
//   Sum                                 float or int32_t
//   Memory                              its local memory, whose panels `lhs` and `rhs` have
//                                       `put(line, k, value)`; a line is a row or a column
//   a constructor                       of (item, memory, lines, operands); starts the sums at 0
//   copies(loader, panel)               optional: true if it has filled the panel a faster way
//   multiply(memory)                    adds the panels' product
//   drain(store)                        calls `store(row, column, four sums)` over the tile
#pragma once

#include "gpu/general/loader.h"

namespace xdnn::gpu {

struct TileTask {
  Operands operands;
  AxisTable batch, rows, columns, depth;
  Place origin;
  Divisor64 row_tiles, column_tiles, parts;
  Index part_depth;
  AccessPattern lhs_access, rhs_access;
  bool result_quads;

  TileTask(const Product& product, const Operands& operands, int tile_rows, int tile_columns,
           int tile_depth, Stream& stream);

  Index groups() const {
    return row_tiles.value() * column_tiles.value() * parts.value() * batch.count;
  }
};

template <class Microkernel>
struct TileLoop {
  static constexpr int kThreads = Microkernel::kThreads, kSubGroup = sub_group_width<Microkernel>();
  static constexpr int kResident = resident_groups<Microkernel>();
  static constexpr int kRows = Microkernel::kRows, kColumns = Microkernel::kColumns,
                       kDepth = Microkernel::kDepth;

  struct Memory {
    typename Microkernel::Memory microkernel;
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
    const Loader<kThreads, kRows, kDepth> lhs = {task.operands.lhs, task.lhs_access, rows,
                                                 memory.lhs_depth};
    const Loader<kThreads, kColumns, kDepth> rhs = {task.operands.rhs, task.rhs_access, columns,
                                                    memory.rhs_depth};
    Microkernel microkernel(item, memory.microkernel, memory.lines, task.operands);
    for (Index k = first; k < end; k += kDepth) {
      copy(item, lhs, memory.microkernel.lhs);
      copy(item, rhs, memory.microkernel.rhs);
      synchronize(item);
      locate_depth(item, memory, k + kDepth, end);
      microkernel.multiply(memory.microkernel);
      synchronize(item);
    }

    const int row_count = int(smaller(task.rows.count - first_row, kRows));
    const int column_count = int(smaller(task.columns.count - first_column, kColumns));
    microkernel.drain([&](int row, int column, Pack<typename Microkernel::Sum, 4> sums) {
      if (row >= row_count || column >= column_count) return;
      task.operands.output.store(
          part, [&](int i) { return rows[row].result + columns[column + i].result; }, sums,
          int(smaller(column_count - column, 4)), task.result_quads);
    });
  }

  template <class Loader, class Panel>
  static XDNN_DEVICE void copy(Item item, const Loader& loader, Panel& panel) {
    if constexpr (requires { Microkernel::copies(loader, panel); }) {
      if (Microkernel::copies(loader, panel)) return;
    }
    loader.copy(item, panel);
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

  static XDNN_DEVICE float zero_point(const FactorView& factor, Index offset, bool real) {
    return factor.zero && real ? float(global(factor.zero)[offset]) : 0;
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
};

template <class Microkernel>
void run_tiles(const Product& product, const Operands& operands, Stream& stream) {
  const TileTask task(product, operands, Microkernel::kRows, Microkernel::kColumns,
                      Microkernel::kDepth, stream);
  using Memory = typename TileLoop<Microkernel>::Memory;
  stream.launch(TileLoop<Microkernel>{task}, task.groups(), sizeof(Memory) + alignof(Memory));
}

// `Microkernel::takes(lhs, rhs)` says which types it multiplies.
template <class Microkernel>
constexpr TileKernel tile_kernel(const char* name, double speed = 1, Index wanted_groups = 512) {
  return {name,  Microkernel::kRows, Microkernel::kColumns, Microkernel::kDepth,
          speed, wanted_groups,      Microkernel::takes,    run_tiles<Microkernel>};
}

}  // namespace xdnn::gpu
