// The portable tile loop on tensor cores, for bf16, f16 and 8-bit integers.
#pragma once

#include "gpu/general/kernels.h"

namespace xdnn::cuda {

gpu::TileKernels tensor_core_tiles();

}  // namespace xdnn::cuda
