// Runs a microkernel over rows of A, and takes each tile's sums to the output while they are still
// in the first-level cache.
#pragma once

#include <span>
#include <vector>

#include "cpu/gemm/output.h"
#include "cpu/gemm/packing.h"

namespace xdnn::cpu {

// Rows of A, in runs of the microkernel's `row_run` evenly spaced rows: 16 for AMX, and otherwise
// 1. A slot is one row of a run.
struct RowSet {
  const Byte* base;
  std::span<const Index> starts;  // Of each run, from `base`.
  Index run_stride = 0;
  bool in_place = false;  // Then the rows may not be in the cache.
};

// Where the slots' sums belong.
struct Destination {
  const Index* rows;  // In the output, or kNoRow for a slot that only fills its run.
  Index column;
  // For a uint8 microkernel: each slot's zero point, and what `sum_columns` gave.
  const std::int32_t* zeros = nullptr;
  const std::int32_t* column_sums = nullptr;
  Index first_slot = 0;  // Among those of `Multiplier::begin`.
  Index row_step = 0;    // From one slot's row to the next, if they are evenly spaced.
};

// Where a chunk of K stands among those that add up to whole sums.
struct Chunk {
  bool first, last;
};

// A zero point as a uint8 microkernel sees it.
inline std::int32_t unsigned_zero(const Matrix& values) {
  return (values.zero ? *values.zero : 0) + (values.type == DType::kI8 ? 128 : 0);
}

// Each thread needs one: it sets up and releases that thread's AMX registers.
class Multiplier {
 public:
  // If A and the output are `warm`, it prefetches only what it is asked to.
  explicit Multiplier(const Microkernel& kernel, bool warm = false);
  Multiplier(const Multiplier&) = delete;
  ~Multiplier();

  // Leaves the sums in `sums`, which has a row for each slot.
  void multiply(const RowSet& a, const Panels& b, std::span<const Block> blocks, Rows sums,
                bool accumulate);

  // The next `multiply` prefetches these too, an even share during each of its tiles.
  void prefetch_meanwhile(const Upcoming& first, const Upcoming& second = {}) {
    upcoming_ = {first, second};
  }

  // Makes room to keep the sums of `slots` rows from one chunk to the next. Not needed if K is one
  // chunk.
  void begin(Index slots, Index columns);

  void multiply(const RowSet& a, const Panels& b, std::span<const Block> blocks, Chunk chunk,
                const Output& output, const Destination& destination);

  // The bytes that `sum_columns` writes.
  Index column_sum_bytes(Index columns) const;
  // Sums B's columns over the chunks so far.
  void sum_columns(const Panels& b, Chunk chunk, Byte* sums);

 private:
  // Takes each tile of rows through the columns, `strip` of them at a time.
  template <class SumsOf, class Prepare, class Finish>
  void for_tiles(const RowSet& a, const Panels& b, std::span<const Block> blocks, bool accumulate,
                 Index strip, Index c_run_stride, SumsOf sums_of, Prepare prepare, Finish finish,
                 const LightSteps* steps = nullptr);
  void run_segments(Tile& tile, bool accumulate, const LightSteps* steps);

  // Fills `segments_`, the lists of blocks that a tile takes in one call each.
  void cut_depth(const Panels& b, std::span<const Block> blocks);

  void prefetch_rows(const RowSet& a, Interval runs, std::span<const Block> blocks, Index columns);

  Index sum_stride(Index columns) const {
    return spread_stride(columns * size_of(kernel_.sum_type));
  }

  const Microkernel& kernel_;
  const bool warm_;
  Scratch tile_, between_chunks_, ones_;
  Byte* kept_ = nullptr;
  std::array<Upcoming, 2> upcoming_;
  PrefetchList next_tile_;
  std::vector<Block> cut_blocks_;
  SmallVector<std::span<const Block>, 4> segments_;
};

}  // namespace xdnn::cpu
