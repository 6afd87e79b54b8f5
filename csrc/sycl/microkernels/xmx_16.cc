// A file for each sub-group width, since a GPU's compiler rejects the other one.
#include "sycl/microkernels/microkernels.h"
#include "sycl/microkernels/xmx_unit.h"

namespace xdnn::gpu {

TileKernels xmx_16_tiles() { return xmx_tiles<XmxUnit, 16>(); }

}  // namespace xdnn::gpu
