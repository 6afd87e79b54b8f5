// What the depthwise kernels share. A thread works on four channels of a strip of outputs along the
// last axis, with a run of taps, so each value that it reads serves several products.
//
// With a stride, a run takes every `step`-th tap, because those taps all read positions with one
// remainder: a lattice.
#pragma once

#include <cmath>

#include "cuda/kernels.h"
#include "cuda/shared/quads.h"
#include "cuda/shared/tiling.h"

namespace xdnn::cuda {

inline constexpr int kMaxRun = 8;
inline constexpr Index kWidestSlab = 512;  // In bytes of a pixel.

// Calls `visit` with `length`, from 1 to kMaxRun, as a constant.
template <int kLength = 1, class Visit>
XDNN_DEVICE void with_run(int length, Visit visit) {
  if (kLength == kMaxRun || length == kLength) return visit(Constant<kLength>{});
  if constexpr (kLength < kMaxRun) with_run<kLength + 1>(length, visit);
}

// Image widths tend to be multiples of 7 or of 8.
inline int strip_length(const OutputTiling& tiling) {
  const Index width = tiling.axes[2].outputs;
  return round_up(width, 7) < round_up(width, 8) ? 7 : 8;
}

template <class Visit>
void with_strip(DType type, int strip, Visit visit) {
  with_float(type, [&](auto x) { strip == 7 ? visit(x, Constant<7>{}) : visit(x, Constant<8>{}); });
}

inline bool is_depthwise(const Convolution& problem) {
  return problem.channels == 1 && problem.features == 1 &&
         problem.groups * size_of(problem.lhs.type) % kVectorBytes == 0;
}

// Cuts the channels into slabs of at most `widest` bytes, and the outputs into tiles. Narrow slabs
// leave room for tiles with less halo, but use memory transactions badly. Returns the slab's bytes,
// or 0. `footprint(slab_bytes, budget)` describes a block, and `idleness(slab_bytes)` is
// the factor by which threads without work slow it down.
template <class Describe, class Idleness>
Index fit_slab(OutputTiling& tiling, Index pixel_bytes, Index widest, Index budget,
               Describe footprint, Idleness idleness) {
  double least = INFINITY;
  Index best = 0;
  const auto consider = [&](Index room) {
    for (Index limit = widest; limit >= kVectorBytes; limit /= 2) {
      const Index slab =
          even_piece(pixel_bytes, limit, limit >= 64 && pixel_bytes % 32 == 0 ? 32 : kVectorBytes);
      OutputTiling trial = tiling;
      const double waste = 1 + 32 / double(slab);
      const double cost = trial.fit(footprint(slab, room)) * idleness(slab) *
                          double(ceil_div(pixel_bytes, slab)) * waste * (room > budget ? 1.5 : 1);
      if (cost < least) least = cost, best = slab, tiling = trial;
    }
  };
  consider(budget);
  if (!best || volume(tiling.taps()) > 128) consider(kMaxLocalBytes);
  return best;
}

}  // namespace xdnn::cuda
