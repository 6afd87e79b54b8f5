// All that the shared kernels know of SYCL and CUDA: work-items, local memory, barriers, launches.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "common/types.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#define XDNN_DEVICE __device__ __forceinline__
#define XDNN_DEVICE_CALL __device__ __noinline__ inline
#else
#include <algorithm>
#include <sycl/ext/intel/experimental/grf_size_properties.hpp>
#include <sycl/sycl.hpp>
#define XDNN_DEVICE __attribute__((always_inline)) inline
#define XDNN_DEVICE_CALL __attribute__((noinline)) inline
#endif

namespace xdnn::gpu {

// A kernel is a trivially copyable functor, of less than 2 KB, with
//   static constexpr int kThreads:       the work-items of a group;
//   static constexpr int kSubGroup:      optional, for SYCL: the width of the matrix unit that it
//                                        uses. It then gets twice the registers too;
//   static constexpr bool kExchanges:    optional, for SYCL: it needs sub-groups of `kLanes`;
//   static constexpr bool kManyRegisters: optional, for SYCL: twice the registers, if it can;
//   static constexpr int kResident:      optional, for CUDA: groups that share a multiprocessor;
//   XDNN_DEVICE void operator()(Item) const.
// SYCL finds a kernel by its type's name, so no two may share one, even in unnamed namespaces.

// So many neighbouring work-items can exchange values. Every Intel GPU has sub-groups this wide.
inline constexpr int kLanes = 16;

// For a kernel that exchanges nothing, but whose registers would spill with 32 lanes.
struct InNarrowSubGroups {
  static constexpr bool kExchanges = true;
};

template <class Kernel>
constexpr int resident_groups() {
  if constexpr (requires { Kernel::kResident; }) return Kernel::kResident;
  return 1;
}

// 0 if the kernel works with sub-groups of any width.
template <class Kernel>
constexpr int sub_group_width() {
  if constexpr (requires { Kernel::kSubGroup; }) return Kernel::kSubGroup;
  return 0;
}

#ifdef __CUDACC__

using NativeStream = cudaStream_t;

class Item {
 public:
  XDNN_DEVICE int thread() const { return threadIdx.x; }
  XDNN_DEVICE Index group() const { return blockIdx.x; }
  XDNN_DEVICE void barrier() const { __syncthreads(); }

  // A barrier that tells whether the condition holds for any work-item of the group.
  XDNN_DEVICE bool any(bool condition) const { return __syncthreads_or(condition); }

  // The value of work-item `thread() ^ distance`. All of the `kLanes` must take part.
  XDNN_DEVICE float exchange(float value, int distance) const {
    return __shfl_xor_sync(0xffffu << (threadIdx.x & kLanes), value, distance);
  }

  // The group's local memory, aligned to 16 bytes.
  template <class T>
  XDNN_DEVICE T* local() const {
    extern __shared__ __align__(128) Byte memory[];
    return reinterpret_cast<T*>(memory);
  }
};

XDNN_DEVICE std::uint64_t multiply_high(std::uint64_t a, std::uint64_t b) {
  return __umul64hi(a, b);
}
XDNN_DEVICE unsigned multiply_high(unsigned a, unsigned b) { return __umulhi(a, b); }

template <class T>
XDNN_DEVICE T* global(T* address) {
  return address;
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, resident_groups<Kernel>())
    entry(const __grid_constant__ Kernel kernel) {
  kernel(Item{});
}

// The most that a group may ask for: every GPU since compute capability 8.0 has this much.
inline constexpr Index kMaxLocalBytes = 99 << 10;

template <class Kernel>
void enqueue(NativeStream stream, const Kernel& kernel, Index groups, Index local_bytes) {
  // Always the same limit, so that concurrent launches cannot lower it for each other.
  if (local_bytes > 48 << 10)
    check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kMaxLocalBytes));
  entry<<<unsigned(groups), Kernel::kThreads, local_bytes, stream>>>(kernel);
  check(cudaGetLastError());
}

#else

using NativeStream = sycl::queue*;  // In order.

class Item {
 public:
  Item(sycl::nd_item<1> item, void* local) : item_(item), local_(local) {}

  XDNN_DEVICE int thread() const { return int(item_.get_local_id(0)); }
  XDNN_DEVICE Index group() const { return Index(item_.get_group(0)); }
  XDNN_DEVICE void barrier() const { sycl::group_barrier(item_.get_group()); }
  XDNN_DEVICE sycl::sub_group sub_group() const { return item_.get_sub_group(); }

  XDNN_DEVICE bool any(bool condition) const {
    barrier();
    return sycl::any_of_group(item_.get_group(), condition);
  }

  XDNN_DEVICE float exchange(float value, int distance) const {
    return sycl::permute_group_by_xor(sub_group(), value, distance);
  }

  // The group's local memory. A type aligned to more than 16 bytes needs the difference as slack.
  template <class T>
  XDNN_DEVICE T* local() const {
    const auto slack = alignof(T) > 16 ? -reinterpret_cast<std::uintptr_t>(local_) % alignof(T) : 0;
    return reinterpret_cast<T*>(static_cast<Byte*>(local_) + slack);
  }

 private:
  sycl::nd_item<1> item_;
  void* local_;
};

template <class Unsigned>
XDNN_DEVICE Unsigned multiply_high(Unsigned a, Unsigned b) {
  return sycl::mul_hi(a, b);
}

// Says that an address is in global memory. Without it, an Intel GPU tests every access for that.
template <class T>
XDNN_DEVICE T* global(T* address) {
  constexpr auto kSpace = sycl::access::address_space::global_space;
  return sycl::ext::oneapi::experimental::static_address_cast<kSpace>(address).get_raw();
}

template <class Kernel>
concept WantsManyRegisters = Kernel::kManyRegisters;

// The three forms of such a kernel. tests/sycl/compile_for_gpus.sh knows their names.
template <class Kernel>
struct WithUsualRegisters : Kernel {
  static constexpr bool kManyRegisters = false;
};

template <class Kernel>
struct OnNarrowGpus : WithUsualRegisters<Kernel> {
  static constexpr bool kTwiceTheRegisters = true;
};

// Where sub-groups have 16 lanes or 32, the compiler takes 32 even if they spill.
template <class Kernel>
struct OnWideGpus : WithUsualRegisters<Kernel> {
  static constexpr int kSubGroup = 16;
};

template <class Kernel>
void enqueue(NativeStream queue, const Kernel& kernel, Index groups, Index local_bytes) {
  queue->submit([&](sycl::handler& handler) {
    const sycl::local_accessor<sycl::uint4> memory(larger(ceil_div(local_bytes, 16), 1), handler);
    const sycl::nd_range<1> range(groups * Kernel::kThreads, Kernel::kThreads);
    namespace oneapi = sycl::ext::oneapi::experimental;
    constexpr auto kTwiceTheRegisters = sycl::ext::intel::experimental::grf_size<256>;
    constexpr auto kSize = oneapi::work_group_size<Kernel::kThreads>;
    // As a call, a large kernel would get a copy of its arguments in each work-item's memory.
    const auto body = [=](sycl::nd_item<1> item)
                          __attribute__((always_inline)) { kernel(Item(item, &memory[0])); };
    const auto run = [&](auto... more) {
      handler.parallel_for(range, oneapi::properties{kSize, more...}, body);
    };
    if constexpr (sub_group_width<Kernel>() > 0)
      run(oneapi::sub_group_size<Kernel::kSubGroup>, kTwiceTheRegisters);
    else if constexpr (requires { Kernel::kExchanges; })
      run(oneapi::sub_group_size<kLanes>);
    else if constexpr (requires { Kernel::kTwiceTheRegisters; })
      run(kTwiceTheRegisters);
    else
      run();
  });
}

// The GPUs that have a matrix unit can double their registers. A CPU refuses such a kernel.
template <WantsManyRegisters Kernel>
void enqueue(NativeStream queue, const Kernel& kernel, Index groups, Index local_bytes) {
  const sycl::device device = queue->get_device();
  const WithUsualRegisters<Kernel> usual = {kernel};
  if (!device.is_gpu() || !device.has(sycl::aspect::ext_intel_matrix))
    return enqueue(queue, usual, groups, local_bytes);
  if (std::ranges::min(device.get_info<sycl::info::device::sub_group_sizes>()) < 16)
    return enqueue(queue, OnNarrowGpus<Kernel>{usual}, groups, local_bytes);
  enqueue(queue, OnWideGpus<Kernel>{usual}, groups, local_bytes);
}

#endif

// Where a call's kernels run, in order. Nothing here waits for the device.
class Stream {
 public:
  // Gives device memory, aligned to 16 bytes, that stays valid until the call's kernels are done.
  using Allocate = std::function<Byte*(Index bytes)>;

  Stream(NativeStream native, Allocate allocate)
      : native_(native), allocate_(std::move(allocate)) {}

  // Launches nothing, so that a call only shows how much workspace it asks for.
  static Stream dry(Allocate allocate) {
    Stream stream(nullptr, std::move(allocate));
    stream.dry_ = true;
    return stream;
  }

  NativeStream native() const { return native_; }
  bool is_dry() const { return dry_; }

  template <class T>
  T* workspace(Index count) {
    return reinterpret_cast<T*>(allocate_(larger(count * Index(sizeof(T)), 1)));
  }

  template <class Kernel>
  void launch(const Kernel& kernel, Index groups, Index local_bytes = 0) {
    if (groups > INT32_MAX) throw std::invalid_argument("a kernel needs over 2^31 work-groups");
    if (groups > 0 && !dry_) enqueue(native_, kernel, groups, local_bytes);
  }

 private:
  NativeStream native_;
  Allocate allocate_;
  bool dry_ = false;
};

}  // namespace xdnn::gpu
