// How threads share a product whose weights were packed before the call.
//
// A *team* takes one band of rows, and each of its threads some of the columns. Every team fetches
// all the weights. But a thread that is a team by itself reads the rows that it wrote in the layer
// before, and fetching them from another core's cache can take longer than fetching from memory.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/isa/tuning.h"
#include "cpu/kernels/contracts/microkernel.h"
#include "cpu/runtime/index_map.h"
#include "cpu/runtime/memory.h"

namespace xdnn::cpu {

struct Teams {
  Index count = 1;
  Index columns = 0;  // Of each thread.

  // `inputs` counts the values of A that each row adds, and `depth` the terms of a sum.
  static Teams of(const Tuning& tuning, const Microkernel& kernel, Index threads, Index rows,
                  Index inputs, Index depth, Index columns) {
    const double per_weight = tuning.fetching_cost * std::sqrt(double(threads));
    Teams best;
    double least = std::numeric_limits<double>::infinity();
    for (Index size = 1;; size = smaller(2 * size, threads)) {
      const Teams teams = {threads / size, round_up(ceil_div(columns, size), kernel.columns)};
      const double band = double(round_up(ceil_div(rows, teams.count), kernel.rows));
      const double foreign = band * double(inputs + teams.columns) * (1 - 1 / double(size));
      const double cost = per_weight * double(depth * teams.columns) + foreign;
      if (cost < least) least = cost, best = teams;
      if (size == threads || teams.columns == kernel.columns) return best;
    }
  }
};

// Whether these columns of the weights stay in the cache from one task to the next, in all their
// chunks. Tasks may then be as short as a tile.
inline bool stays_cached(const Tuning& tuning, const Microkernel& kernel, Index depth,
                         Index columns) {
  const Index bytes = depth * columns * size_of(kernel.b_type);
  return double(bytes) <= tuning.weights_cache_share * double(cache_bytes());
}

// If a thread takes only one block of the columns, the next is another thread's to prefetch.
inline bool takes_several_blocks(Index threads, Index teams, Index blocks) {
  return blocks * teams > threads;
}

// A task is one piece of the rows by one block of the columns. Tasks go down a team's band, then
// on to the next block, and then to the next team.
struct TeamTask {
  TeamTask(Digits& digits, Index pieces, Index blocks, Index teams) {
    const Index index = digits.take(pieces * blocks);
    band = share({0, pieces}, ((index / blocks + 1) * teams - 1) / pieces, teams);
    Digits within(index - band.first * blocks);
    piece = band.first + within.take(band.size()), block = within.rest();
  }

  Interval band;  // The team's pieces.
  Index piece, block;
};

}  // namespace xdnn::cpu
