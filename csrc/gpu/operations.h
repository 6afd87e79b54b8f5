// The contractions on a GPU. Each enqueues its kernels on the stream, and never waits.
#pragma once

#include <string>

#include "common/problems/convolution.h"
#include "common/problems/matmul.h"
#include "gpu/general/kernels.h"

namespace xdnn::gpu {

// `device_kernels` are the tile kernels that this device has besides the general ones.
void run(const Convolution& problem, Stream& stream, TileKernels device_kernels = {});
void run(const Matmul& problem, Stream& stream, TileKernels device_kernels = {});

// The kernel that `run` chooses, for people to read.
std::string kernel_name(const Convolution& problem, TileKernels device_kernels = {});
std::string kernel_name(const Matmul& problem, TileKernels device_kernels = {});

}  // namespace xdnn::gpu
