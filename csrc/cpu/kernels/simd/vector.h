// The widest vectors that this translation unit's flags allow, and their loads and stores.
//
// Like everything in cpu/kernels but the contracts, it has internal linkage, so that the linker
// cannot merge code for different instruction sets.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/isa/simd.h"
#include "cpu/kernels/contracts/kernel_set.h"

#define XDNN_UNROLL _Pragma("GCC unroll 32")

namespace xdnn::cpu {
namespace {

constexpr int kVectorBytes = Simd::kBytes, kRegisters = Simd::kRegisters;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes = kLanes<T>>
using Vector = typename VectorOf<T, Lanes>::Type;

using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;
using Words = Vector<std::uint32_t>;

// Prefetches the line `distance` bytes further on, which need not exist.
XDNN_INLINE void prefetch_ahead(const Byte* from, Index distance) {
  __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(from) + distance), 0, 2);
}

template <class T>
XDNN_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

// The first `bytes` of a vector; the others are zero.
template <class V>
XDNN_INLINE V load_first(const void* from, Index bytes) {
  if (bytes >= Index{sizeof(V)}) return load<V>(from);
  return Simd::load_partial<V>(from, bytes);
}

template <class V>
XDNN_INLINE void store_first(void* to, V value, Index bytes) {
  if (bytes >= Index{sizeof(V)}) return store(to, value);
  Byte padded[kVectorBytes] = {};
  store(padded, value);
  Simd::store_partial(to, padded, bytes);
}

// Calls `body(first, count)` for each vector's worth of `total`; all but the last have a constant
// count, so that only the tail pays for partial accesses.
template <int Lanes, class Body>
XDNN_INLINE void for_vectors(Index total, Body body) {
  Index first = 0;
  for (; first + Lanes <= total; first += Lanes)
    body(first, std::integral_constant<Index, Lanes>{});
  if (first < total) body(first, total - first);
}

// Calls `body` with `count`, from 1 to Limit, as a compile-time constant.
template <int Limit, class Body>
XDNN_INLINE void with_constant(Index count, Body body) {
  if constexpr (Limit > 1) {
    if (count < Limit) return with_constant<Limit - 1>(count, body);
  }
  body(std::integral_constant<int, Limit>{});
}

// The lanes of a and b in turn, within each group of `Group` lanes, from its low or high half.
template <bool High, int Group, class V, int... Lane>
XDNN_INLINE V zip(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int kCount = sizeof...(Lane);
  return __builtin_shufflevector(
      a, b, (Lane / Group * Group + High * Group / 2 + Lane % Group / 2 + Lane % 2 * kCount)...);
}

template <bool High, int Group = 0, class V>
XDNN_INLINE V zip(V a, V b) {
  constexpr int kCount = sizeof(V) / sizeof(a[0]);
  return zip<High, Group ? Group : kCount>(a, b, std::make_integer_sequence<int, kCount>{});
}

// The sums of the lanes of four vectors.
template <class T, int Lanes = kLanes<T>>
XDNN_INLINE Vector<T, 4> sum_lanes(const Vector<T, Lanes> (&v)[4]) {
  const auto fold = [](auto a, auto b) { return zip<false, 4>(a, b) + zip<true, 4>(a, b); };
  const auto quads = fold(fold(v[0], v[2]), fold(v[1], v[3]));
  const auto* bytes = reinterpret_cast<const Byte*>(&quads);
  auto total = load<Vector<T, 4>>(bytes);
  for (int quad = 1; quad < Lanes / 4; ++quad) total += load<Vector<T, 4>>(bytes + 16 * quad);
  return total;
}

}  // namespace
}  // namespace xdnn::cpu
