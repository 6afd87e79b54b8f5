// The contractions on a GPU. Each enqueues its kernels on the stream, and never waits.
#pragma once

#include <string>

#include "common/problems/convolution.h"
#include "common/problems/matmul.h"
#include "gpu/general/kernels.h"

namespace xdnn::gpu {

// `own` are the tile kernels that this device has beside the general ones.
void run(const Convolution& problem, Stream& stream, TileKernels own = {});
void run(const Matmul& problem, Stream& stream, TileKernels own = {});

// The kernel that `run` chooses, for people to read.
std::string kernel_name(const Convolution& problem, TileKernels own = {});
std::string kernel_name(const Matmul& problem, TileKernels own = {});

}  // namespace xdnn::gpu
