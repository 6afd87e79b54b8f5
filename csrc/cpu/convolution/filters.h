// The weights of a forward pass or a data gradient, as a matrix for each tap and group.
#pragma once

#include "common/problems/convolution.h"
#include "cpu/kernels/contracts/views.h"
#include "cpu/runtime/index_map.h"

namespace xdnn::cpu {

class Filters {
 public:
  explicit Filters(const Convolution& problem);

  // Rows are the channels read, and columns those written. `tap` counts as in the weights.
  Matrix matrix(Index set, Index tap, Index group) const;

  const Index fan_in, fan_out;  // Channels read and written by a group.
  Index images, sets;           // Consecutive `images` share a set of weights.

 private:
  const Convolution& problem_;
  IndexMap offsets_, zero_offsets_;
};

}  // namespace xdnn::cpu
