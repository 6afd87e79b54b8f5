// Blocks of B in weights that were packed before the call: see common/packed_layout.h.
#pragma once

#include <optional>

#include "common/packed_layout.h"
#include "common/problems/contraction.h"
#include "cpu/gemm/packing.h"
#include "cpu/gemm/prefetch_list.h"
#include "cpu/runtime/index_map.h"

namespace xdnn::cpu {

// See `Tuning::warm_bytes`.
inline bool is_warm(const Contraction& problem, const Tuning& tuning) {
  return problem.lhs.bytes() + problem.result.bytes() <= tuning.warm_bytes;
}

class PackedWeights {
 public:
  // What a plan would read: for each group, a matrix of `lines` lines of taps by `columns`.
  struct Shape {
    const Microkernel& kernel;
    Index groups, lines, columns, tap_depth, line_depth;

    // None if the weights are too large for the header.
    std::optional<PackedLayout> layout() const;
  };

  // Throws std::invalid_argument if the problem has packed weights of any other shape, or if its
  // loops take none.
  PackedWeights(const Contraction& problem, const std::optional<Shape>& shape);

  explicit operator bool() const { return all_.data; }

  // `k` starts at a multiple of the kernel's `depth_step`, and `columns` at a panel.
  Panels block(Index group, Interval k, Interval columns) const;

  // What a worker reads after this block: the next chunk of K, or else the next columns. No packing
  // brings weights into the cache, so the multiplications before must prefetch them.
  Upcoming after(Index group, Interval k, Interval columns, Index chunk_depth) const;

  // For a worker's first block: see cpu/runtime/lookahead.h.
  static void note_first(const Panels& block);

 private:
  Panels all_;  // Of the first group.
  Index groups_ = 0, group_bytes_ = 0;
};

}  // namespace xdnn::cpu
