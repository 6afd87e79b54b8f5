// The widest vectors that this translation unit's flags allow, and their loads and stores.
//
// Like every header in this folder but the contract, it has internal linkage, so that code for
// different instruction sets cannot be merged.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/kernels/contract.h"

#ifdef __SSE2__
// GCC 12 warns of the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define XDNN_UNROLL _Pragma("GCC unroll 32")

namespace xdnn::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kLanes<T>>
using Vector = typename VectorOf<T, Lanes>::Type;

using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;
using Words = Vector<std::uint32_t>;

template <class V>
XDNN_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
XDNN_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Requests the line `distance` bytes further on, which need not exist.
XDNN_INLINE void read_ahead(const Byte* from, Index distance) {
  __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(from) + distance), 0, 2);
}

template <class To, class From>
XDNN_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
XDNN_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

// Copies at most a vector's bytes, and touches no others.
XDNN_INLINE void copy_few(void* to, const void* from, Index bytes) {
  auto* target = static_cast<Byte*>(to);
  auto* source = static_cast<const Byte*>(from);
  const auto both_ends = [&](Index size) {
    std::memcpy(target, source, size);
    std::memcpy(target + bytes - size, source + bytes - size, size);
  };
  if (kVectorBytes > 32 && bytes >= 32) return both_ends(32);
  if (bytes >= 16) return both_ends(16);
  if (bytes >= 8) return both_ends(8);
  if (bytes >= 4) return both_ends(4);
  if (bytes >= 2) return both_ends(2);
  if (bytes == 1) *target = *source;
}

// The first `bytes` of a vector; the others are zero.
template <class V>
XDNN_INLINE V load_first(const void* from, Index bytes) {
  if (bytes >= Index{sizeof(V)}) return load<V>(from);
#ifdef __AVX512BW__
  const __m512i wide = _mm512_maskz_loadu_epi8((std::uint64_t{1} << bytes) - 1, from);
  return load<V>(&wide);
#else
  Byte padded[kVectorBytes] = {};
  std::memcpy(padded, from, bytes);
  return load<V>(padded);
#endif
}

template <class V>
XDNN_INLINE void store_first(void* to, V value, Index bytes) {
  if (bytes >= Index{sizeof(V)}) return store(to, value);
  Byte padded[kVectorBytes] = {};
  store(padded, value);
#ifdef __AVX512BW__
  _mm512_mask_storeu_epi8(to, (std::uint64_t{1} << bytes) - 1, load<__m512i>(padded));
#else
  copy_few(to, padded, bytes);
#endif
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
