// Small tables that the host builds and kernels read.
#pragma once

#include <span>

#include "gpu/device/platform.h"

namespace xdnn::gpu {

// Carries a multiple of 8 bytes to the device in kernels' arguments. Unlike a copy from host
// memory, that needs nothing to outlive the call, and can be recorded in a command buffer.
void upload(Byte* target, std::span<const Byte> bytes, Stream& stream);

}  // namespace xdnn::gpu
