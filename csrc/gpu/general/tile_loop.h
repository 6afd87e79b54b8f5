// The tile loop. A work-group computes one tile of a product, in steps along K. While a microkernel
// multiplies one step's panels in local memory, the loaders fill those of a later step.
//
// A microkernel has:
//   kThreads, kRows, kColumns, kDepth   the work-group, its tile and a step; multiples of 4
//   kStages                             how many steps' panels are in local memory
//   kPlainLoops                         copies of the loop for factors that are copied as they are:
//                                       0, 1, or 4 for one for each pair of directions
//   Word                                the type of its offsets (reach.h)
//   Memory                              its local memory, with the panels `stages[i].lhs` and
//   `.rhs` a constructor                       of (item, memory, output); starts the sums at 0
//   multiply(stage, directions, lhs, rhs, fetch)
//                                       adds a stage's product, and calls `fetch()` once on the way
//   kMultipliesLate                     optional: plain loops call its `multiply_late` instead
//   drain(lhs, rhs, output)             gives its sums to a `TileOutput`
// Here `lhs` and `rhs` are the loaders.
#pragma once

#include "gpu/general/loader.h"
#include "gpu/general/tile_output.h"

namespace xdnn::gpu {

struct TileTask {
  Operands operands;
  Place origin;
  Bounds bounds;
  // Work-groups that run together take a band of columns, so that they share both factors in cache.
  Divisor32 band_tiles, row_tiles, bands, parts;
  Index part_depth, groups;
  AccessPattern lhs_access, rhs_access;
  QuadLayout layout;

  TileTask(const PackedProduct& packed, const Product& product, const Operands& operands,
           int tile_rows, int tile_columns, int tile_depth);
};

template <class Table>
struct TileAxes {
  Table batch, rows, columns, depth;
};

// Whether each factor is read along K.
struct Directions {
  bool lhs, rhs;
};

template <class Microkernel>
struct TileLoop {
  static constexpr int kThreads = Microkernel::kThreads, kSubGroup = sub_group_width<Microkernel>();
  static constexpr int kResident = resident_groups<Microkernel>();
  static constexpr bool kManyRegisters = requires { requires Microkernel::kManyRegisters; };
  static constexpr int kRows = Microkernel::kRows, kColumns = Microkernel::kColumns,
                       kDepth = Microkernel::kDepth, kStages = Microkernel::kStages;
  // Terms are located a span at a time, so that every work-item takes part. With two work-items for
  // each term of a step, each takes one factor: then all steps are alike, and need no branch.
  static constexpr bool kInPairs = kThreads == 2 * kDepth;
  static constexpr int kSpan = kInPairs ? kDepth : larger(kThreads, kDepth),
                       kSpanSteps = kSpan / kDepth;
  static_assert(kSpan % kDepth == 0 && (kInPairs || kSpan % kThreads == 0) &&
                (kStages > 1 || kThreads == 1));
  using Word = typename Microkernel::Word;

  struct Memory {
    typename Microkernel::Memory microkernel;
    Lines<Word, kRows> rows;
    Lines<Word, kColumns> columns;
    Reach<Word> terms[2][2 * kSpan];  // Of each factor.
  };

  TileTask task;
  TileAxes<std::conditional_t<sizeof(Word) == 4, ShortAxisTable, AxisTable>> axes;

  XDNN_DEVICE void operator()(Item item) const {
    Memory& memory = *item.local<Memory>();
    int batch = int(item.group());
    const int in_band = task.band_tiles.take(batch);
    const Index first_row = Index{task.row_tiles.take(batch)} * kRows;
    const Index first_column =
        Index{task.bands.take(batch) * task.band_tiles.value + in_band} * kColumns;
    const Index part = task.parts.take(batch), first = part * task.part_depth;
    const int terms = int(larger(smaller(task.part_depth, axes.depth.count - first), 0));

    locate_lines(item, memory, axes.batch.at(batch, task.origin), first_row, first_column);
    locate_terms(item, memory, first, 0, terms);
    synchronize(item);
    auto& stages = memory.microkernel.stages;
    Loader<decltype(stages[0].lhs), Word, kThreads, true> lhs(
        item, task.operands.lhs, task.lhs_access, task.bounds, memory.rows);
    Loader<decltype(stages[0].rhs), Word, kThreads, false> rhs(
        item, task.operands.rhs, task.rhs_access, task.bounds, memory.columns);
    const TileOutput output = {task.operands,
                               task.layout,
                               part,
                               memory.rows.result,
                               memory.columns.result,
                               int(smaller(axes.rows.count - first_row, kRows)),
                               int(smaller(axes.columns.count - first_column, kColumns))};
    Microkernel microkernel(item, memory.microkernel, output);

    const Directions along_depth = {task.lhs_access.along_depth, task.rhs_access.along_depth};
    const auto run = [&](auto plain, Directions directions) __attribute__((always_inline)) {
      run_steps<decltype(plain)::value>(item, memory, microkernel, lhs, rhs, directions, first,
                                        terms);
    };
    constexpr std::true_type kPlain;
    if (Microkernel::kPlainLoops == 0 || !lhs.is_plain() || !rhs.is_plain()) {
      while (true) {
        run(std::false_type{}, along_depth);
        if (!lhs.start_second_pass(item) && !rhs.start_second_pass(item)) break;
        locate_terms(item, memory, first, 0, terms);
        synchronize(item);
      }
    } else if constexpr (Microkernel::kPlainLoops == 1) {
      run(kPlain, along_depth);
    } else if constexpr (Microkernel::kPlainLoops == 4) {
      if (along_depth.lhs)
        along_depth.rhs ? run(kPlain, {true, true}) : run(kPlain, {true, false});
      else
        along_depth.rhs ? run(kPlain, {false, true}) : run(kPlain, {false, false});
    }
    wait_for_copies<0>();
    microkernel.drain(lhs, rhs, output);
  }

  template <bool kPlain, class Lhs, class Rhs>
  XDNN_DEVICE void run_steps(Item item, Memory& memory, Microkernel& microkernel, Lhs& lhs,
                             Rhs& rhs, Directions along_depth, Index first, int terms) const {
    auto& stages = memory.microkernel.stages;
    const unsigned steps = unsigned(terms + kDepth - 1) / kDepth;
    if constexpr (kPlain) lhs.start_plain(along_depth.lhs), rhs.start_plain(along_depth.rhs);
    // A plain loop has no branch for its last steps: it fetches on beyond the edge, which reads
    // nothing. A step's panels go to the stage that the last barrier has freed.
    unsigned next = 0, free = 0;
    const auto fetch = [&]() __attribute__((always_inline)) {
      if (kPlain || next < steps) {
        const unsigned term = next % (2 * kSpanSteps) * kDepth;
        lhs.template fetch<kPlain>(stages[free].lhs, memory.terms[0] + term, along_depth.lhs);
        rhs.template fetch<kPlain>(stages[free].rhs, memory.terms[1] + term, along_depth.rhs);
      }
      if constexpr (Lhs::kInBackground) close_copies();
    };
    const auto deliver = [&]() __attribute__((always_inline)) {
      if (kPlain || next < steps) {
        lhs.template deliver<kPlain>(stages[free].lhs, along_depth.lhs);
        rhs.template deliver<kPlain>(stages[free].rhs, along_depth.rhs);
      }
      free = free + 1 == kStages ? 0 : free + 1;
      if (++next % kSpanSteps == 0 && (kPlain || next < steps))
        locate_terms(item, memory, first, next * kDepth, terms);
    };

#pragma unroll 1
    while (next + 1 < kStages) {
      fetch();
      deliver();
      if (kSpanSteps + 1 < kStages) synchronize(item);
    }
    const auto for_steps = [&](auto multiply) __attribute__((always_inline)) {
#pragma unroll 1
      while (next + 1 < steps + kStages) {
        if constexpr (Lhs::kInBackground) wait_for_copies<kStages - 2>();
        synchronize(item);
        multiply(stages[free + 1 == kStages ? 0 : free + 1]);
        deliver();
      }
    };
    if constexpr (kPlain && requires { requires Microkernel::kMultipliesLate; }) {
      typename Microkernel::Slice late = {};
      for_steps([&](auto& stage) __attribute__((always_inline)) {
        microkernel.multiply_late(stage, along_depth, late, fetch);
      });
      microkernel.add(late);
    } else {
      for_steps([&](auto& stage) __attribute__((always_inline)) {
        microkernel.multiply(stage, along_depth, lhs, rhs, fetch);
      });
    }
  }

  // With its range known, a loop over a work-group's share of a table often needs no branch.
  static XDNN_DEVICE unsigned thread_of(Item item) { return unsigned(item.thread()) % kThreads; }

  static XDNN_DEVICE void synchronize(Item item) {
    if constexpr (kThreads > 1) item.barrier();
  }

  static XDNN_DEVICE float zero_point(const FactorView& factor, Index offset) {
    return factor.zero ? float(global(factor.zero)[offset]) : 0;
  }

  // An index beyond an edge wraps around, so its place is that of a real line or term.
  XDNN_DEVICE void locate_lines(Item item, Memory& memory, const Place& corner, Index first_row,
                                Index first_column) const {
    for (unsigned i = thread_of(item); i < kRows; i += kThreads) {
      const Place place = axes.rows.at(first_row + i, corner);
      memory.rows.reach[i] = {Word(place.lhs), Word(place.position[0])};
      memory.rows.result[i] = place.result;
      memory.rows.zero[i] = zero_point(task.operands.lhs, place.lhs_zero);
    }
    for (unsigned i = kThreads - 1 - thread_of(item); i < kColumns; i += kThreads) {
      const Place place = axes.columns.at(first_column + i, corner);
      memory.columns.reach[i] = {Word(place.rhs), 0};
      memory.columns.result[i] = Word(place.result - corner.result);
      memory.columns.zero[i] = zero_point(task.operands.rhs, place.rhs_zero);
    }
  }

  // Those of the span from `start`, in a part that has `terms` of them from `first` on.
  XDNN_DEVICE void locate_terms(Item item, Memory& memory, Index first, unsigned start,
                                unsigned terms) const {
#pragma unroll 1
    for (int done = 0; done < kSpan; done += kThreads) {
      const unsigned i = start + done + thread_of(item) % kSpan;
      // This never holds. Without a branch here, Intel's compiler spills in sub-groups of 8.
      if (!kInPairs && kSubGroup == 8 && item.thread() >= kSpan) break;
      const Place place = axes.depth.at(first + i);
      const Word within = i < terms ? Reach<Word>::kWithinSum : 0;
      const auto write = [&](bool right) {
        memory.terms[right][i % (2 * kSpan)] = {Word(right ? place.rhs : place.lhs),
                                                Word(right ? 0 : place.position[0]) + within};
      };
      kInPairs ? write(thread_of(item) >= kSpan) : (write(false), write(true));
    }
  }
};

template <class Microkernel>
void run_tiles(const Product& product, const Operands& operands, Stream& stream) {
  using Loop = TileLoop<Microkernel>;
  using Memory = typename Loop::Memory;
  const PackedProduct packed = pack_positions(product, 8 * sizeof(typename Loop::Word)).value();
  const TileTask task(packed, product, operands, Loop::kRows, Loop::kColumns, Loop::kDepth);
  const auto launch = [&](auto... tables) {
    stream.launch(Loop{task, {tables...}}, task.groups, sizeof(Memory) + alignof(Memory));
  };
  if constexpr (sizeof(typename Loop::Word) == 4) {
    launch(ShortAxisTable(packed.batch), ShortAxisTable(packed.rows),
           ShortAxisTable(packed.columns), ShortAxisTable(packed.depth));
  } else {
    const auto tables =
        upload_axes({&packed.batch, &packed.rows, &packed.columns, &packed.depth}, stream);
    launch(tables[0], tables[1], tables[2], tables[3]);
  }
}

// `Microkernel::takes(lhs, rhs)` says which types it multiplies. The cores are an H100's.
template <class Microkernel>
constexpr TileKernel tile_kernel(const char* name, double speed = 1, int cores = 132) {
  return {name,
          Microkernel::kRows,
          Microkernel::kColumns,
          Microkernel::kDepth,
          8 * sizeof(typename Microkernel::Word),
          speed,
          cores,
          resident_groups<Microkernel>(),
          Microkernel::takes,
          run_tiles<Microkernel>};
}

}  // namespace xdnn::gpu
