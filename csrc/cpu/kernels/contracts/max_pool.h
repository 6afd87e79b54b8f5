// The contract of the kernel that takes the maximum of one window of a max-pool.
#pragma once

#include "cpu/kernels/contracts/views.h"

namespace xdnn::cpu {

// A rectangle of at least one pixel. Each has `bytes` of f32, bf16 or uint8, and follows its
// neighbour.
struct PoolWindow {
  const Byte* first;
  Index rows, row_stride, pixels, bytes;
  DType type;
};

// Writes each channel's maximum, as common/problems/max_pool.h defines it.
using PoolMaximum = void(Byte* to, const PoolWindow&);

}  // namespace xdnn::cpu
