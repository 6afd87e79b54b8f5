// How the norms' kernels move a vector, which is 16 bytes of neighbouring values.
//
// A thread copies the vectors that it will need into shared memory that no other thread reads. The
// copies run in the background, so a few warps keep many bytes on their way, and need no barrier.
#pragma once

#include "cuda/shared/quads.h"

namespace xdnn::cuda::norm {

// Each multiprocessor runs one block, which has all of its registers and shared memory.
inline constexpr int kBlockThreads = 512;
// One vector for each thread of a block. Shared memory is counted in these.
inline constexpr Index kSheetBytes = kBlockThreads * sizeof(uint4);

template <class T>
inline constexpr int kPerVector = sizeof(uint4) / sizeof(T);

template <class T>
using Values = Pack<float, kPerVector<T>>;

template <class T>
XDNN_DEVICE Values<T> unpack(uint4 bits) {
  if constexpr (std::is_same_v<T, float>) {
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
            __uint_as_float(bits.w)};
  } else {
    const float2 a = widen_pair<T>(bits.x), b = widen_pair<T>(bits.y), c = widen_pair<T>(bits.z),
                 d = widen_pair<T>(bits.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }
}

template <class T>
XDNN_DEVICE uint4 pack(const Values<T>& v) {
  if constexpr (std::is_same_v<T, float>) {
    return {__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]),
            __float_as_uint(v[3])};
  } else {
    return {narrow_pair<T>(v[0], v[1]), narrow_pair<T>(v[2], v[3]), narrow_pair<T>(v[4], v[5]),
            narrow_pair<T>(v[6], v[7])};
  }
}

template <class T>
XDNN_DEVICE void add_vector(Values<T>& v, uint4 bits) {
  const Values<T> addend = unpack<T>(bits);
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) v[i] += addend[i];
}

// Tells the second-level cache whether a copy is the last to need its bytes.
struct Reuse {
  std::uint64_t policy;

  static XDNN_DEVICE Reuse likely() {
    Reuse reuse;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(reuse.policy));
    return reuse;
  }

  static XDNN_DEVICE Reuse none() {
    Reuse reuse;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(reuse.policy));
    return reuse;
  }
};

// One thread's vector in a sheet of shared memory, and in the sheets after it.
struct Slot {
  unsigned address;

  static XDNN_DEVICE Slot in_sheet(Item item, int sheet) {
    return Slot{unsigned(__cvta_generic_to_shared(item.local<uint4>() + item.thread()))} + sheet;
  }

  XDNN_DEVICE Slot operator+(int sheets) const { return {address + sheets * int(kSheetBytes)}; }

  XDNN_DEVICE void start_copy(const uint4* source, Reuse reuse) const {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(source), "l"(reuse.policy)
                 : "memory");
  }

  // Fills the first half.
  XDNN_DEVICE void start_copy(const uint2* source) const {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(source) : "memory");
  }

  XDNN_DEVICE uint4& operator*() const {
    return *static_cast<uint4*>(__cvta_shared_to_generic(address));
  }
};

// Makes one batch of the copies that this thread has started since the last batch, even of none.
XDNN_DEVICE void end_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches but the latest `kPending`.
template <int kPending>
XDNN_DEVICE void await_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Null for an absent array.
inline uint4* vectors(const Array& array) { return reinterpret_cast<uint4*>(array.data); }

}  // namespace xdnn::cuda::norm
