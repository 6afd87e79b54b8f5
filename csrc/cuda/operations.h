// The contractions on an NVIDIA GPU: a tuned kernel where one applies, or else the general ones.
// This header needs no CUDA compiler.
#pragma once

#include <functional>
#include <string>

#include "common/problem.h"

struct CUstream_st;

namespace xdnn::cuda {

// Gives device memory, aligned to 16 bytes, that stays valid until the call's kernels are done.
using Allocate = std::function<Byte*(Index bytes)>;

// Each is defined for a Convolution and a Matmul.

// Enqueues the kernels, and never waits.
template <class Problem>
void run(const Problem& problem, CUstream_st* stream, Allocate allocate);

// Makes the same requests for memory as `run`, without a GPU.
template <class Problem>
void dry_run(const Problem& problem, Allocate allocate);

// For people to read. That of a tuned kernel starts with "tuned".
template <class Problem>
std::string kernel_name(const Problem& problem);

// Why this machine's driver or one of its GPUs cannot run the kernels. Empty without a driver.
std::string device_error();

}  // namespace xdnn::cuda
