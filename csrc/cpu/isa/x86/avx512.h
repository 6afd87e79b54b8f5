// The vector primitives for AVX-512 F, BW, DQ and VL. cpu/isa/generic.h says what each computes.
#pragma once

#include <type_traits>

#include "cpu/isa/generic.h"
#include "cpu/isa/x86/intrinsics.h"

namespace xdnn::cpu {
namespace {

struct Simd : GenericSimd<64> {
  static constexpr int kRegisters = 32;

  template <class V>
  static XDNN_INLINE V load_partial(const void* from, Index bytes) {
    const __m512i wide = _mm512_maskz_loadu_epi8((std::uint64_t{1} << bytes) - 1, from);
    return load<V>(&wide);
  }

  static XDNN_INLINE void store_partial(void* to, const Byte* from, Index bytes) {
    _mm512_mask_storeu_epi8(to, (std::uint64_t{1} << bytes) - 1, load<__m512i>(from));
  }

  static XDNN_INLINE void store_non_temporal(void* to, Words value) {
    _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(value));
  }
  static XDNN_INLINE void fence() { _mm_sfence(); }

  // Inserting from memory costs no shuffle.
  static XDNN_INLINE Words load_quads(const Byte* from, Index stride) {
    __m512i quads = _mm512_castsi128_si512(load<__m128i>(from));
    quads = _mm512_inserti32x4(quads, load<__m128i>(from + 4 * stride), 1);
    quads = _mm512_inserti32x4(quads, load<__m128i>(from + 8 * stride), 2);
    return Words(_mm512_inserti32x4(quads, load<__m128i>(from + 12 * stride), 3));
  }

  template <class NearZero>
  static XDNN_INLINE Floats exp2(Floats x, NearZero near_zero) {
    const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(near_zero(fraction), x - fraction);
  }

  static XDNN_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
  static XDNN_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }

  // GCC would split a widening __builtin_convertvector into halves or scalars.
  template <class T>
  static XDNN_INLINE Ints widen(PerWord<T> values) {
    if constexpr (sizeof(T) == 2) {
      return Ints(_mm512_cvtepu16_epi32(__m256i(values)));
    } else {
      const __m128i bytes = __m128i(values);
      return Ints(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
    }
  }

  template <class T>
  static XDNN_INLINE Shorts widen_to_shorts(PerShort<T> values) {
    return Shorts(std::is_signed_v<T> ? _mm512_cvtepi8_epi16(__m256i(values))
                                      : _mm512_cvtepu8_epi16(__m256i(values)));
  }

  template <class T>
  static XDNN_INLINE PerWord<T> narrow(Ints values) {
    if constexpr (sizeof(T) == 2) {
      return PerWord<T>(_mm512_cvtepi32_epi16(__m512i(values)));
    } else {
      return PerWord<T>(_mm512_cvtepi32_epi8(__m512i(values)));
    }
  }

  // NaN converts to the lowest integer.
  static XDNN_INLINE Words to_unsigned_bytes(const Floats (&values)[4]) {
    const auto ints = [&](int i) { return _mm512_cvtps_epi32(min(Floats{} + 255, values[i])); };
    const __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32(ints(0), ints(1)),
                                              _mm512_packs_epi32(ints(2), ints(3)));
    const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return Words(_mm512_permutexvar_epi32(__m512i(order), bytes));
  }

  static XDNN_INLINE Floats from_bf16(Halves halves) {
    return Floats(Words(widen<std::uint16_t>(halves)) << 16);
  }

  static XDNN_INLINE Shorts pair_to_bf16(Floats a, Floats b) {
    if (_mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q)) [[unlikely]]
      return GenericSimd::pair_to_bf16(a, b);
    const auto rounded = [](Floats v) {
      const Words bits = Words(v);
      const __mmask16 odd = _mm512_test_epi32_mask(__m512i(bits), _mm512_set1_epi32(0x10000));
      return Words(_mm512_mask_add_epi32(__m512i(bits + 0x7fff), odd, __m512i(bits),
                                         _mm512_set1_epi32(0x8000)));
    };
    return high_halves(rounded(a), rounded(b), std::make_integer_sequence<int, 32>{});
  }

  static XDNN_INLINE Floats from_f16(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }

  static XDNN_INLINE Halves to_f16(Floats v) {
    return Halves(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

  static XDNN_INLINE Words add_in_place(Words sum, Words term) {
    asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(term));
    return sum;
  }

  static XDNN_INLINE Floats add_product_in_place(Floats sum, Floats a, Floats b) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  static XDNN_INLINE void claim_line(const void* line) {
    asm volatile("prefetchw (%0)" : : "r"(line));
  }

  static XDNN_INLINE Words add_pairs(Shorts v) {
    return multiply_add_pairs(Words(v), Words(Shorts{} + 1));
  }

  static XDNN_INLINE Words multiply_add_pairs(Words a, Words b) {
    return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  }

  static XDNN_INLINE Shorts multiply_add_bytes(Words a, Words b) {
    return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
  }

  // Moves the signs of a to b.
  static XDNN_INLINE Shorts multiply_add_signed_bytes(Words a, Words b) {
    const __mmask64 negative = _mm512_movepi8_mask(__m512i(a));
    return multiply_add_bytes(
        Words(_mm512_abs_epi8(__m512i(a))),
        Words(_mm512_mask_sub_epi8(__m512i(b), negative, __m512i{}, __m512i(b))));
  }

  static XDNN_INLINE Longs multiply_low_words(Longs values, std::uint32_t factor) {
    return Longs(_mm512_mul_epu32(__m512i(values), __m512i(Words{} + factor)));
  }
};

}  // namespace
}  // namespace xdnn::cpu
