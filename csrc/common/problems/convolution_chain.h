// Forward convolutions, of which each reads the result of the one before.
#pragma once

#include <vector>

#include "common/problems/convolution.h"

namespace xdnn {

// Only the first layer's x and the last one's result have memory. No layer has outer axes, dropout
// or an accumulator, and all have the same number of spatial axes, which is at least one. Along the
// first of those, every window overlaps its input.
struct ConvolutionChain {
  std::vector<Convolution> layers;
};

// The index of a layer's first spatial axis among its `axes`.
inline int row_axis(const Convolution& layer) { return kSpatialAxes + 2 - layer.result.rank(); }

}  // namespace xdnn
