// How sums in f32 are cut so that their relative error stays under 1e-5 at any length.
//
// Terms that are alike all round the same way, so a chain of n additions can be off by n * 2^-26.
// A sum therefore has three levels, whose chains together stay under 670: a microkernel adds up a
// segment of terms, a task adds up the segments of one part, and `SplitOutput` adds up the parts.
#pragma once

#include "common/types.h"

namespace xdnn::cpu {

// Each segment costs one store of the tile, so this is long enough for the common K of 3 x 3 x 64.
inline constexpr Index kLongestSegment = 576;

// More parts than this are added in f64.
inline constexpr Index kMostPartsInF32 = 32;

// The fewest parts for a sum in `type` that is made of `pieces`, each of at most `piece_terms`.
inline Index fewest_parts(DType type, Index pieces, Index piece_terms) {
  // The additions within a segment, plus the segments of a part.
  constexpr Index kLongestChain = 624;
  if (type != DType::kF32) return 1;
  const Index segments = larger(ceil_div(piece_terms, kLongestSegment), 1);
  const Index pieces_in_part = (kLongestChain - smaller(piece_terms, kLongestSegment)) / segments;
  return larger(ceil_div(pieces, larger(pieces_in_part, 1)), 1);
}

}  // namespace xdnn::cpu
