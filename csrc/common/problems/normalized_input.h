// A batch norm in two halves, for a layer that normalises its input as it loads it.
#pragma once

#include "common/problems/channel_norm.h"
#include "common/problems/convolution.h"

namespace xdnn {

// Writes the statistics of a batch norm without a residual, and has no `result`.
struct NormStatistics : ChannelNorm {};

// A forward pass or a weight gradient, without steps. In place of `lhs` it reads the result that
// `norm` would give for it in the same type, from those statistics. The padding is still zero.
struct NormalizedConvolution : Convolution {
  ChannelNorm norm;
};

}  // namespace xdnn
