// Accesses to global memory under a condition, each in one instruction. For plain C++, the compiler
// would put the arithmetic of the address under the condition too, and repeat it for every access.
#pragma once

#include "cuda/shared/quads.h"

namespace xdnn::cuda {

// `first + pitch * count`, in one instruction if `count` is a constant.
template <class T>
XDNN_DEVICE T* along(T* first, int pitch, int count) {
  using Bytes = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Bytes*>(first) +
                              Index{pinned(pitch)} * (count * int(sizeof(T))));
}

#define XDNN_IF(operand, access) "{ .reg .pred p; setp.ne.b32 p, " operand ", 0; @p " access "; }"

// Reads two bytes or four of an array that no kernel is writing. Otherwise `word` stays as it is.
template <int kBytes>
XDNN_DEVICE void load_if(unsigned wanted, unsigned& word, const void* address) {
  if constexpr (kBytes == 2)
    asm volatile(XDNN_IF("%2", "ld.global.nc.u16 %0, [%1]")
                 : "+r"(word)
                 : "l"(address), "r"(wanted));
  else
    asm volatile(XDNN_IF("%2", "ld.global.nc.b32 %0, [%1]")
                 : "+r"(word)
                 : "l"(address), "r"(wanted));
}

template <int kBytes>
XDNN_DEVICE void load_if(unsigned wanted, uint2& words, const void* address) {
  asm volatile(XDNN_IF("%3", "ld.global.nc.v2.b32 {%0, %1}, [%2]")
               : "+r"(words.x), "+r"(words.y)
               : "l"(address), "r"(wanted));
}

template <int kBytes>
XDNN_DEVICE void load_if(unsigned wanted, uint4& words, const void* address) {
  asm volatile(XDNN_IF("%5", "ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]")
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(address), "r"(wanted));
}

XDNN_DEVICE void prefetch_if(unsigned wanted, const void* address) {
  asm volatile(XDNN_IF("%1", "prefetch.global.L2 [%0]")::"l"(address), "r"(wanted));
}

// Rounds values that then take two bytes or four.
template <class T, int kChannels>
XDNN_DEVICE void write_if(unsigned wanted, T* address, Pack<float, kChannels> v) {
  unsigned word = __float_as_uint(v[0]);
  if constexpr (sizeof(T) == 2) word = narrow_pair<T>(v[0], v[kChannels - 1]);
  if constexpr (sizeof(T) * kChannels == 2)
    asm volatile(XDNN_IF("%2", "st.global.u16 [%0], %1")::"l"(address), "r"(word), "r"(wanted));
  else
    asm volatile(XDNN_IF("%2", "st.global.b32 [%0], %1")::"l"(address), "r"(word), "r"(wanted));
}

#undef XDNN_IF

}  // namespace xdnn::cuda
