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

inline bool has_whole_vectors(const Convolution& problem) {
  return problem.groups * size_of(problem.lhs.type) % kVectorBytes == 0;
}

// Image widths tend to be multiples of 7 or of 8. Other pixels than whole vectors need more
// registers, so they get the shorter strip.
inline int strip_length(const Convolution& problem, const OutputTiling& tiling) {
  const Index width = tiling.axes[2].outputs;
  return round_up(width, 7) < round_up(width, 8) || !has_whole_vectors(problem) ? 7 : 8;
}

// Calls `visit` with a value of the type, the strip's length and `has_whole_vectors`, as constants.
template <class Visit>
void with_strip(const Convolution& problem, int strip, Visit visit) {
  with_float(problem.lhs.type, [&](auto x) {
    if (!has_whole_vectors(problem)) return visit(x, Constant<7>{}, std::false_type{});
    strip == 7 ? visit(x, Constant<7>{}, std::true_type{})
               : visit(x, Constant<8>{}, std::true_type{});
  });
}

inline bool is_depthwise(const Convolution& problem) {
  return problem.channels == 1 && problem.features == 1 && problem.groups % 2 == 0 &&
         problem.groups * size_of(problem.lhs.type) >= kVectorBytes;
}

// `copy`, in accesses of 4, 8 or 16 bytes.
template <int kThreads, bool kWholeVectors>
XDNN_DEVICE void copy_by(int access, Byte* target, const SharedBuffer& buffer, const Crop& crop) {
  if constexpr (kWholeVectors)
    copy<kThreads>(target, buffer, crop);
  else
    access == 8 ? copy<kThreads, 8>(target, buffer, crop) : copy<kThreads, 4>(target, buffer, crop);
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
