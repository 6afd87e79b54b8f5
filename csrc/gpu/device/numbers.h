// Reading and writing every stored type, one element or four at a time. GPUs get no f64.
#pragma once

#include "gpu/device/platform.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace xdnn::gpu {

// It is loaded or stored in one access, so its address must be a multiple of its size.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];

  XDNN_INLINE T& operator[](int i) { return at[i]; }
  XDNN_INLINE const T& operator[](int i) const { return at[i]; }
};

using Float4 = Pack<float, 4>;

// Shifts all values down by one, and returns the one that was first. With this a loop can visit an
// array that stays in registers, whereas a variable index would put the array in memory.
template <class T, int kCount>
XDNN_DEVICE T shift(T (&values)[kCount], T last) {
  const T first = values[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) values[i - 1] = values[i];
  values[kCount - 1] = last;
  return first;
}

struct BFloat16 {
  std::uint16_t bits;
};

struct Float16 {
  std::uint16_t bits;
};

XDNN_INLINE bool is_aligned(const void* address, Index bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

// The elementary functions of common/post_ops.h.
struct Math {
  using Value = float;
  using Real = float;
#ifdef __CUDACC__
#define XDNN_FUNCTION(name, function) \
  static XDNN_INLINE float name(float x) { return function##f(x); }
  static XDNN_INLINE float pow(float x, float y) { return powf(x, y); }
#else
#define XDNN_FUNCTION(name, function) \
  static XDNN_INLINE float name(float x) { return sycl::function(x); }
  static XDNN_INLINE float pow(float x, float y) { return sycl::pow(x, y); }
#endif
  XDNN_FUNCTION(abs, fabs)
  XDNN_FUNCTION(erfc, erfc)
  XDNN_FUNCTION(exp, exp)
  XDNN_FUNCTION(expm1, expm1)
  XDNN_FUNCTION(log, log)
  XDNN_FUNCTION(log1p, log1p)
  XDNN_FUNCTION(round, rint)
  XDNN_FUNCTION(sqrt, sqrt)
  XDNN_FUNCTION(tanh, tanh)
#undef XDNN_FUNCTION
};

template <class T>
XDNN_DEVICE float widen(T x) {
  return float(x);
}

// Rounds half to even. An integer type saturates, and takes NaN as 0.
template <class T>
XDNN_DEVICE T narrow(float x) {
  constexpr bool kSigned = T(-1) < T(0);
  constexpr Index kEnd = Index{1} << (8 * sizeof(T) - kSigned), kLowest = kSigned ? -kEnd : 0;
  x = Math::round(x);
  return x != x ? T(0) : x >= float(kEnd) ? T(kEnd - 1) : x <= float(kLowest) ? T(kLowest) : T(x);
}

template <>
XDNN_DEVICE float narrow<float>(float x) {
  return x;
}

#ifdef __CUDACC__

XDNN_DEVICE float widen(BFloat16 x) { return __uint_as_float(std::uint32_t{x.bits} << 16); }
XDNN_DEVICE float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }

template <>
XDNN_DEVICE BFloat16 narrow<BFloat16>(float x) {
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
}

template <>
XDNN_DEVICE Float16 narrow<Float16>(float x) {
  return {__half_as_ushort(__float2half_rn(x))};
}

#else

XDNN_DEVICE float widen(BFloat16 x) { return sycl::bit_cast<float>(std::uint32_t{x.bits} << 16); }
XDNN_DEVICE float widen(Float16 x) { return float(sycl::bit_cast<sycl::half>(x.bits)); }

template <>
XDNN_DEVICE BFloat16 narrow<BFloat16>(float x) {
  const auto bits = sycl::bit_cast<std::uint32_t>(x);
  return {std::uint16_t(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

template <>
XDNN_DEVICE Float16 narrow<Float16>(float x) {
  return {sycl::bit_cast<std::uint16_t>(sycl::half(x))};
}

#endif

// Calls `visit` with a value of the C++ type that stores `type`.
template <class Visit>
XDNN_DEVICE auto with_type(DType type, Visit visit) {
  switch (type) {
    case DType::kBF16:
      return visit(BFloat16{});
    case DType::kF16:
      return visit(Float16{});
    case DType::kI8:
      return visit(std::int8_t{});
    case DType::kU8:
      return visit(std::uint8_t{});
    case DType::kI32:
      return visit(std::int32_t{});
    default:
      return visit(float{});
  }
}

template <class T>
XDNN_DEVICE Float4 load4(const T* source) {
  const auto pack = *reinterpret_cast<const Pack<T, 4>*>(source);
  return {widen(pack[0]), widen(pack[1]), widen(pack[2]), widen(pack[3])};
}

template <class T>
XDNN_DEVICE void store4(T* target, Float4 v) {
  *reinterpret_cast<Pack<T, 4>*>(target) = {narrow<T>(v[0]), narrow<T>(v[1]), narrow<T>(v[2]),
                                            narrow<T>(v[3])};
}

// The same in global memory, for a type that is known only at run time. Indices count elements.
XDNN_DEVICE float load(const Byte* data, DType type, Index index) {
  return with_type(type, [=](auto x) {
    return widen(reinterpret_cast<const decltype(x)*>(global(data))[index]);
  });
}

XDNN_DEVICE Float4 load4(const Byte* data, DType type, Index index) {
  return with_type(type, [=](auto x) {
    return load4(reinterpret_cast<const decltype(x)*>(global(data)) + index);
  });
}

XDNN_DEVICE void store(Byte* data, DType type, Index index, float v) {
  with_type(type, [=](auto x) {
    reinterpret_cast<decltype(x)*>(global(data))[index] = narrow<decltype(x)>(v);
  });
}

XDNN_DEVICE void store4(Byte* data, DType type, Index index, Float4 v) {
  with_type(type, [=](auto x) { store4(reinterpret_cast<decltype(x)*>(global(data)) + index, v); });
}

}  // namespace xdnn::gpu
