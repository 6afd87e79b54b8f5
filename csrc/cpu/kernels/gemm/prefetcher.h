// Requests a tile's list of cache lines, an even share at each step of a microkernel.
#pragma once

#include "cpu/kernels/simd/vector.h"

namespace xdnn::cpu {
namespace {

class Prefetcher {
 public:
  XDNN_INLINE Prefetcher(const Tile& tile, Index steps)
      : next_(tile.prefetches),
        left_(tile.prefetch_count),
        share_(left_ ? ceil_div(left_, steps) : 0) {}

  XDNN_INLINE void step() {
    const Index count = smaller(share_, left_);
    left_ -= count;
    for (const Byte* const* end = next_ + count; next_ != end; ++next_) {
      __builtin_prefetch(*next_, 0, 2);
      asm volatile("");  // GCC deletes a loop that only prefetches.
    }
  }

 private:
  const Byte* const* next_;
  Index left_, share_;
};

}  // namespace
}  // namespace xdnn::cpu
