// A max-pool of channels-last images.
#pragma once

#include "common/array.h"

namespace xdnn {

// x and the result have one type, f32, bf16 or uint8, and differ only in the two axes before their
// last. Every window overlaps x, and the padding takes no part. NaN wins, and +0 beats -0.
struct MaxPool {
  struct Axis {
    Index input, output, window, stride, padding;
  };

  Array x, result;
  Axis height, width;
};

}  // namespace xdnn
