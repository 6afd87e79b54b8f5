// A deterministic weight gradient: resident blocks each sum a fixed share of the tiles into a part
// of their own, and a second kernel adds the parts in order.
#pragma once

#include "common/problems/convolution.h"
#include "gpu/device/platform.h"

namespace xdnn::cuda {

class PartialSums {
 public:
  // A share takes `blocks` blocks and writes `parts` whole gradients, in f32. `resident` blocks of
  // `local_bytes` at most fit a multiprocessor.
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
