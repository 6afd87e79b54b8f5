// Makes a weight gradient deterministic. Each block sums a fixed share of the tiles into a separate
// part, and a second kernel adds the parts in order.
#pragma once

#include "common/problems/convolution.h"
#include "gpu/device/platform.h"

namespace xdnn::cuda {

class PartialSums {
 public:
  // Each share of the `tiles` is computed by `blocks` blocks, and writes `parts` arrays of the
  // gradient's shape, in f32. A multiprocessor holds at most `resident` blocks, each with
  // `local_bytes` of shared memory.
  PartialSums(const Convolution& problem, gpu::Stream& stream, Index tiles, Index blocks,
              int resident, Index local_bytes, Index parts = 1);

  int shares() const { return shares_; }
  float* data() const { return data_; }
  void add_up() const;

 private:
  const Convolution& problem_;
  gpu::Stream& stream_;
  int shares_;
  Index parts_;
  float* data_;
};

}  // namespace xdnn::cuda
