// Arranges the outputs of a box as rows for a microkernel.
#pragma once

#include <vector>

#include "cpu/convolution/window.h"
#include "cpu/gemm/multiplier.h"

namespace xdnn::cpu {

// Outputs that use the same taps.
struct Region {
  std::array<Interval, kSpatialAxes> taps;
  Interval runs;
};

class Regions {
 public:
  // If `trim`, outputs are grouped by which of their taps miss the padding, so that padding costs
  // nothing and need not be stored. Otherwise there is one region, with all taps.
  void arrange(const Phase& phase, const Box& box, const Window& window, Index row_run, bool trim);

  // One of `count` shares of the runs, which cuts no tile of `tile_runs` short.
  Interval slice(Index index, Index count, Index tile_runs) const;

  void clear() { regions.clear(), starts.clear(), result_rows.clear(); }

  std::vector<Region> regions;
  std::vector<Index> starts;       // For each run: its offset in the window.
  std::vector<Index> result_rows;  // For each slot.

 private:
  struct Stretch {
    Interval outputs, taps;
  };

  void add_line(Index offset, Index step, Index row, Index row_step, Index count, Index row_run);

  std::array<std::vector<Stretch>, kSpatialAxes> stretches_;
};

}  // namespace xdnn::cpu
