// The vector primitives whose best instructions differ between CPUs, in the compiler's own
// vector extensions. An instruction set derives its `Simd` from these, and replaces those that it
// can do faster.
#pragma once

#include <cstring>
#include <utility>

#include "common/types.h"

namespace xdnn::cpu {
namespace {

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};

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

template <class To, class From>
XDNN_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <int Bytes>
struct GenericSimd {
  static constexpr int kBytes = Bytes;

  // A whole vector of T, and as many T as a vector has 32-bit or 16-bit lanes.
  template <class T>
  using Whole = typename VectorOf<T, Bytes / sizeof(T)>::Type;
  template <class T>
  using PerWord = typename VectorOf<T, Bytes / 4>::Type;
  template <class T>
  using PerShort = typename VectorOf<T, Bytes / 2>::Type;

  using Floats = Whole<float>;
  using Ints = Whole<std::int32_t>;
  using Words = Whole<std::uint32_t>;
  using Shorts = Whole<std::int16_t>;
  using Longs = Whole<std::uint64_t>;
  using Halves = PerWord<std::uint16_t>;

  // Copies at most a vector's bytes, and touches no others.
  static XDNN_INLINE void copy_few(void* to, const void* from, Index bytes) {
    auto* target = static_cast<Byte*>(to);
    auto* source = static_cast<const Byte*>(from);
    const auto both_ends = [&](Index size) {
      std::memcpy(target, source, size);
      std::memcpy(target + bytes - size, source + bytes - size, size);
    };
    if (Bytes > 32 && bytes >= 32) return both_ends(32);
    if (bytes >= 16) return both_ends(16);
    if (bytes >= 8) return both_ends(8);
    if (bytes >= 4) return both_ends(4);
    if (bytes >= 2) return both_ends(2);
    if (bytes == 1) *target = *source;
  }

  // Reads fewer bytes than a vector has. The others are zero.
  template <class V>
  static XDNN_INLINE V load_partial(const void* from, Index bytes) {
    Byte padded[Bytes] = {};
    std::memcpy(padded, from, bytes);
    return load<V>(padded);
  }

  // Writes fewer bytes than a vector has. A whole vector can be read at `from`.
  static XDNN_INLINE void store_partial(void* to, const Byte* from, Index bytes) {
    copy_few(to, from, bytes);
  }

  // To an aligned address, past the caches if the processor can. Other threads may see the value
  // only after this one has called `fence`.
  static XDNN_INLINE void store_non_temporal(void* to, Words value) { store(to, value); }
  static XDNN_INLINE void fence() {}

  // Asks for a cache line that is about to be written, which other cores may still hold. It pays
  // only where a vector is a whole line.
  static XDNN_INLINE void claim_line(const void*) {}

  // 16 bytes from each of the rows 0, 4, 8, ...
  static XDNN_INLINE Words load_quads(const Byte* from, Index stride) {
    Byte quads[Bytes];
    for (int i = 0; i < Bytes / 16; ++i) std::memcpy(quads + 16 * i, from + 4 * i * stride, 16);
    return load<Words>(quads);
  }

  // 2^x for x <= 0, from `near_zero`, which gives it from -1/2 to 1/2. A result that is too small
  // to be normal may be 0.
  template <class NearZero>
  static XDNN_INLINE Floats exp2(Floats x, NearZero near_zero) {
    // Adding this leaves the exponent field of the nearest power of two in the low bits.
    constexpr float kShift = 0x1.8p23f + 127;
    const Floats lowest = Floats{} - 127;
    x = lowest > x ? lowest : x;
    const Floats shifted = x + kShift;
    return near_zero(x - (shifted - kShift)) * Floats(Words(shifted) << 23);
  }

  // If either is NaN, these give b.
  static XDNN_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
  static XDNN_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

  // T is int8, uint8 or uint16.
  template <class T>
  static XDNN_INLINE Ints widen(PerWord<T> values) {
    return __builtin_convertvector(values, Ints);
  }

  // T is int8 or uint8.
  template <class T>
  static XDNN_INLINE Shorts widen_to_shorts(PerShort<T> values) {
    return __builtin_convertvector(values, Shorts);
  }

  // For values that fit T, which has 8 or 16 bits.
  template <class T>
  static XDNN_INLINE PerWord<T> narrow(Ints values) {
    return __builtin_convertvector(values, PerWord<T>);
  }

  // Four vectors in a row, rounded half to even. It saturates, and NaN gives 0.
  static XDNN_INLINE Words to_unsigned_bytes(const Floats (&values)[4]) {
    // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
    const Floats shift = Floats{} + 0x1.8p23f;
    PerWord<std::uint8_t> bytes[4];
    for (int i = 0; i < 4; ++i) {
      const Floats v = min(max(values[i], Floats{}), Floats{} + 255);
      bytes[i] = narrow<std::uint8_t>(Ints(v + shift) - Ints(shift));
    }
    return load<Words>(bytes);
  }

  static XDNN_INLINE Floats from_bf16(Halves halves) {
    return Floats(Words(widen<std::uint16_t>(halves)) << 16);
  }

  // The high half of each word is the value in bf16, rounded half to even.
  static XDNN_INLINE Words round_to_bf16(Floats v) {
    const Words bits = Words(v);
    return v != v ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  }

  template <int... Lane>
  static XDNN_INLINE Shorts high_halves(Words a, Words b, std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(Shorts(a), Shorts(b), (2 * Lane + 1)...);
  }

  // The values of a, and then those of b.
  static XDNN_INLINE Shorts pair_to_bf16(Floats a, Floats b) {
    return high_halves(round_to_bf16(a), round_to_bf16(b),
                       std::make_integer_sequence<int, Bytes / 2>{});
  }

  static XDNN_INLINE Floats from_f16(Halves halves) {
    const Ints bits = widen<std::uint16_t>(halves), magnitude = bits & 0x7fff;
    const Ints normal = (magnitude << 13) + (112 << 23);
    const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    const Ints value = magnitude < 0x400    ? subnormal
                       : magnitude < 0x7c00 ? normal
                                            : normal | 0x7f800000;
    return Floats(Words(value) | Words(bits & 0x8000) << 16);
  }

  // Rounds half to even.
  static XDNN_INLINE Halves to_f16(Floats v) {
    const Words magnitude = Words(v) & 0x7fffffff;
    const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Adding 1/2 leaves the multiples of 2^-24 in the low bits, rounded.
    const Words subnormal = Words(Floats(magnitude) + 0.5f) - bits_as<std::uint32_t>(0.5f);
    const Words special = v != v ? Words{} + 0x7e00u : Words{} + 0x7c00u;
    const Words value = magnitude < (113 << 23)   ? subnormal
                        : magnitude < (143 << 23) ? normal
                                                  : special;
    return narrow<std::uint16_t>(Ints(value | (Words(v) >> 16 & 0x8000)));
  }

  // These two update `sum` in its register. In an unrolled loop, a compiler that is free to reorder
  // or move the sums runs out of registers.
  static XDNN_INLINE Words add_in_place(Words sum, Words term) { return sum + term; }
  static XDNN_INLINE Floats add_product_in_place(Floats sum, Floats a, Floats b) {
    return sum + a * b;
  }

  // Each word receives the sum of its two int16.
  static XDNN_INLINE Words add_pairs(Shorts v) {
    return Words((Ints(Words(v) << 16) >> 16) + (Ints(v) >> 16));
  }

  // Each word holds two int16. Multiplies them pairwise, and adds the two products.
  static XDNN_INLINE Words multiply_add_pairs(Words a, Words b) {
    return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16));
  }

  // Multiplies the unsigned bytes of a by the signed bytes of b, and adds each pair of products,
  // whose sum must fit 16 bits.
  static XDNN_INLINE Shorts multiply_add_bytes(Words a, Words b) {
    return Shorts(a & 0x00ff00ff) * low_bytes(b) + Shorts(a >> 8 & 0x00ff00ff) * (Shorts(b) >> 8);
  }

  // The same for two signed operands, of which b has no -128.
  static XDNN_INLINE Shorts multiply_add_signed_bytes(Words a, Words b) {
    return low_bytes(a) * low_bytes(b) + (Shorts(a) >> 8) * (Shorts(b) >> 8);
  }

  static XDNN_INLINE Shorts low_bytes(Words pairs) {
    return Shorts(Whole<std::uint16_t>(pairs) << 8) >> 8;
  }

  // The 64-bit product of each lane's low word and `factor`.
  static XDNN_INLINE Longs multiply_low_words(Longs values, std::uint32_t factor) {
    return (values & 0xffffffff) * factor;
  }
};

}  // namespace
}  // namespace xdnn::cpu
