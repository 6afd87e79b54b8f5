// The choice of a kernel, and of how many parts to split K into, by shapes and types alone.
#pragma once

#include "gpu/general/kernels.h"

namespace xdnn::gpu {

struct Plan {
  const TileKernel* tiles = nullptr;  // Without one, the strip kernel.
  Index parts = 1;
};

// `device_kernels` are the tile kernels that this device has besides the general ones.
Plan make_plan(const Products& products, TileKernels device_kernels);

}  // namespace xdnn::gpu
