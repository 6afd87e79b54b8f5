// Reading, writing and multiplying a quad, which is four neighbouring channels, in the fewest
// instructions.
#pragma once

#include <type_traits>

#include "gpu/device/floats.h"
#include "gpu/device/numbers.h"

namespace xdnn::cuda {

using namespace gpu;

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Returns `value`, but hides from the compiler where it came from. The compiler can then neither
// hoist what depends on it out of a loop, which would cost registers, nor recompute it at each use.
XDNN_DEVICE int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

XDNN_DEVICE float pinned(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

template <class T>
XDNN_DEVICE T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Two 16-bit floats in a word.
template <class T>
XDNN_DEVICE float2 widen_pair(unsigned word) {
  if constexpr (std::is_same_v<T, BFloat16>)
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  else
    return __half22float2(reinterpret_cast<const __half2&>(word));
}

template <class T>
XDNN_DEVICE unsigned narrow_pair(float low, float high) {
  unsigned word;
  if constexpr (std::is_same_v<T, BFloat16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

template <class T>
XDNN_DEVICE Float4 read_quad(const Byte* source) {
  if constexpr (std::is_same_v<T, float>) {
    const auto v = *reinterpret_cast<const float4*>(source);
    return {v.x, v.y, v.z, v.w};
  } else {
    const auto words = *reinterpret_cast<const uint2*>(source);
    const float2 low = widen_pair<T>(words.x), high = widen_pair<T>(words.y);
    return {low.x, low.y, high.x, high.y};
  }
}

template <class T>
XDNN_DEVICE void write_quad(T* target, Float4 v) {
  if constexpr (std::is_same_v<T, float>)
    *reinterpret_cast<float4*>(target) = {v[0], v[1], v[2], v[3]};
  else
    *reinterpret_cast<uint2*>(target) = {narrow_pair<T>(v[0], v[1]), narrow_pair<T>(v[2], v[3])};
}

// The same for one, two or four channels.
template <int kChannels, class T>
XDNN_DEVICE Pack<float, kChannels> read_channels(const T* source) {
  if constexpr (kChannels == 4) {
    return read_quad<T>(reinterpret_cast<const Byte*>(source));
  } else if constexpr (kChannels == 1) {
    return {widen(*source)};
  } else if constexpr (std::is_same_v<T, float>) {
    return *reinterpret_cast<const Pack<float, 2>*>(source);
  } else {
    const float2 pair = widen_pair<T>(*reinterpret_cast<const unsigned*>(source));
    return {pair.x, pair.y};
  }
}

template <int kChannels, class T>
XDNN_DEVICE void write_channels(T* target, Pack<float, kChannels> v) {
  if constexpr (kChannels == 4)
    write_quad(target, v);
  else if constexpr (kChannels == 1)
    *target = narrow<T>(v[0]);
  else if constexpr (std::is_same_v<T, float>)
    *reinterpret_cast<float2*>(target) = {v[0], v[1]};
  else
    *reinterpret_cast<unsigned*>(target) = narrow_pair<T>(v[0], v[1]);
}

// One pack of channels or two, in as few accesses as they allow.
template <int kCount, int kChannels, class T>
XDNN_DEVICE void write_packs(T* target, const Pack<float, kChannels>* v) {
  if constexpr (kCount == 2 && kChannels == 4 && sizeof(T) == 2) {
    *reinterpret_cast<uint4*>(target) = {
        narrow_pair<T>(v[0][0], v[0][1]), narrow_pair<T>(v[0][2], v[0][3]),
        narrow_pair<T>(v[1][0], v[1][1]), narrow_pair<T>(v[1][2], v[1][3])};
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) write_channels(target + kChannels * i, v[i]);
  }
}

template <int kChannels>
XDNN_DEVICE Pack<float, kChannels> repeated(float value) {
  Pack<float, kChannels> v;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) v[i] = value;
  return v;
}

// It may also be false because their sum overflows.
template <int kCount>
XDNN_DEVICE bool are_finite(const Float4 (&quads)[kCount]) {
  float total = 0;
#pragma unroll
  for (const Float4& quad : quads) total += (quad[0] + quad[1]) + (quad[2] + quad[3]);
  return is_finite(total);
}

template <int kChannels>
XDNN_DEVICE void add_product(Pack<float, kChannels>& sum, Pack<float, kChannels> a,
                             Pack<float, kChannels> b) {
#pragma unroll
  for (int i = 0; i < kChannels; ++i) sum[i] = fmaf(a[i], b[i], sum[i]);
}

// Copies registers to an array that can be indexed at run time, in local memory. A plain copy would
// let the compiler keep the original there too, and store to it in every loop.
template <int kCount>
XDNN_DEVICE void park(float (&parked)[4 * kCount], const Float4 (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    float value = values[i / 4][i % 4];
    asm volatile("" : "+f"(value));
    parked[i] = value;
  }
}

}  // namespace xdnn::cuda
