// Copies from global to local memory that go on while a work-item computes. Only CUDA has them.
#pragma once

#include "gpu/device/platform.h"

namespace xdnn::gpu {

#ifdef __CUDACC__

inline constexpr bool kHasBackgroundCopies = true;

// Starts to copy 16 aligned bytes. Unless `real`, it writes zeros and reads nothing.
XDNN_DEVICE void start_copy(void* target, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                   unsigned(__cvta_generic_to_shared(target))),
               "l"(source), "r"(real ? 16 : 0));
}

// Makes one batch of the copies that this work-item has started since the last.
XDNN_DEVICE void close_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for all of this work-item's batches but the latest `kOpen`.
template <int kOpen>
XDNN_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kOpen) : "memory");
}

#else

inline constexpr bool kHasBackgroundCopies = false;

void start_copy(void* target, const void* source, bool real);
XDNN_DEVICE void close_copies() {}
template <int kOpen>
XDNN_DEVICE void wait_for_copies() {}

#endif

}  // namespace xdnn::gpu
