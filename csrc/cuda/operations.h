// The operations on an NVIDIA GPU: a tuned kernel where one applies, or else the general ones.
// This header needs no CUDA compiler.
#pragma once

#include <functional>
#include <string>

#include "common/plan_summary.h"
#include "common/types.h"

struct CUstream_st;

namespace xdnn::cuda {

// Gives device memory, aligned to 16 bytes, that stays valid until the call's kernels are done.
using Allocate = std::function<Byte*(Index bytes)>;

// Each is defined for the problem of every operation in ffi/platforms/cuda_module.cc.

// Enqueues the kernels, and never waits.
template <class AnyProblem>
void run(const AnyProblem& problem, CUstream_st* stream, Allocate allocate);

// Makes the same requests for memory as `run`, without a GPU.
template <class AnyProblem>
void dry_run(const AnyProblem& problem, Allocate allocate);

// The kernel that `run` chooses. The workspace is left at 0: `dry_run` measures it.
template <class AnyProblem>
PlanSummary describe(const AnyProblem& problem);

}  // namespace xdnn::cuda
