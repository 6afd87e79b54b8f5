// Small tables that the host builds and kernels read.
#pragma once

#include <span>

#include "gpu/device/platform.h"

namespace xdnn::gpu {

// Copies a multiple of 8 bytes to the device, as the arguments of small kernels. Unlike a copy from
// host memory, that needs no buffer to outlive the call, and can be recorded in a command buffer.
void upload(Byte* target, std::span<const Byte> bytes, Stream& stream);

}  // namespace xdnn::gpu
