// The integer matrix-vector kernel for CPUs with an instruction that multiplies four unsigned bytes
// by four signed ones. The weights are shifted to be the unsigned ones, because the correction for
// that shift needs only the sum of each row of x.
#pragma once

#include "cpu/kernels/matvec/integer_matvec.h"

namespace xdnn::cpu {
namespace {

// Exchanges quad q of v[i] with quad i of v[q].
XDNN_INLINE void transpose_whole_quads(Words (&v)[4]) {
  constexpr auto kAll = std::make_integer_sequence<int, kWordLanes>{};
  const Words a = zip_quads<false>(v[0], v[2], kAll), b = zip_quads<false>(v[1], v[3], kAll);
  const Words c = zip_quads<true>(v[0], v[2], kAll), d = zip_quads<true>(v[1], v[3], kAll);
  v[0] = zip_quads<false>(a, b, kAll), v[1] = zip_quads<true>(a, b, kAll);
  v[2] = zip_quads<false>(c, d, kAll), v[3] = zip_quads<true>(c, d, kAll);
}

// Puts the sums in the order that `add_byte_rows` works in, or back.
inline void swap_order(const Matvec& product) {
  for (Index row = 0; row < product.rows; ++row) {
    for (Index n = 0; n < product.columns; n += kVectorBytes) {
      Words v[4];
      std::memcpy(v, product.sums[row] + 4 * n, sizeof v);
      transpose_whole_quads(v);
      std::memcpy(product.sums[row] + 4 * n, v, sizeof v);
    }
  }
}

// For contiguous rows of w: adds 4 * Quads of them to the sums. Beyond K, x is zero.
template <class Arithmetic, int Quads>
[[gnu::flatten, gnu::noinline]] void add_byte_rows(const Matvec product, Rows x, Index k,
                                                   Words sign) {
  using Bytes = Vector<std::uint8_t>;
  const Index stride = product.w.row_stride, last = (product.depth - 1 - k) * stride;
  for_vectors<kVectorBytes>(product.columns, [&](Index first, auto count) {
    const Byte* w = product.w.at(k, first).data;
    const auto row = [&](int i) {
      const Byte* source = w + smaller(i * stride, last);
      prefetch_ahead(source, 4 * Quads * stride);
      return Bytes(load_first<Words>(source, count) ^ sign);
    };
    Words weights[Quads][4];
    XDNN_UNROLL
    for (int q = 0; q < Quads; ++q) {
      const Bytes a = row(4 * q), b = row(4 * q + 1), c = row(4 * q + 2), d = row(4 * q + 3);
      const Shorts low_ab = Shorts(zip<false, 16>(a, b)), low_cd = Shorts(zip<false, 16>(c, d));
      const Shorts high_ab = Shorts(zip<true, 16>(a, b)), high_cd = Shorts(zip<true, 16>(c, d));
      weights[q][0] = Words(zip<false, 8>(low_ab, low_cd));
      weights[q][1] = Words(zip<true, 8>(low_ab, low_cd));
      weights[q][2] = Words(zip<false, 8>(high_ab, high_cd));
      weights[q][3] = Words(zip<true, 8>(high_ab, high_cd));
    }
    for (Index i = 0; i < product.rows; ++i) {
      XDNN_UNROLL
      for (int n = 0; n < 4; ++n) {
        Byte* target = product.sums[i] + 4 * first + n * kVectorBytes;
        Words sum = load<Words>(target);
        XDNN_UNROLL
        for (int q = 0; q < Quads; ++q) {
          const Words factors = splat(load<std::uint32_t>(x[i] + k + 4 * q));
          sum = Arithmetic::add_product(sum, weights[q][n], factors);
        }
        store(target, sum);
      }
    }
  });
}

template <class Arithmetic, int RowCount>
[[gnu::flatten, gnu::noinline]] void add_byte_dots(const Matvec product, Index column, Words sign) {
  add_dots<Arithmetic, RowCount>(product, column, [&](const Byte* from, Index count) {
    return load_first<Words>(from, count) ^ sign;
  });
}

template <class Arithmetic>
bool byte_matvec(const Matvec& product) {
  alignas(kVectorBytes) std::int8_t bytes[kByteMatvecRows][kMatvecDepth];
  bool fits = product.rows <= kByteMatvecRows;
  for (Index row = 0; fits && row < product.rows; ++row) {
    std::int16_t beyond = 0;
    for (Index k = 0; k < product.depth; ++k) {
      const auto value = load<std::int16_t>(product.x[row] + 2 * k);
      bytes[row][k] = std::int8_t(value);
      beyond |= value ^ std::int8_t(value);
    }
    std::memset(bytes[row] + product.depth, 0,
                round_up(product.depth, kVectorBytes) - product.depth);
    fits = beyond == 0;
  }
  if (!fits) return false;

  const Rows x = {reinterpret_cast<Byte*>(bytes), kMatvecDepth};
  const std::uint32_t shift = product.w.type == DType::kI8 ? 128 : 0;
  const Words sign = splat(shift * 0x01010101);
  if (product.w.column_stride == 1) {
    swap_order(product);
    for (Index k = 0; k < product.depth; k += 16) add_byte_rows<Arithmetic, 4>(product, x, k, sign);
    swap_order(product);
  } else {
    for (Index n = 0; n < product.columns; n += 4) {
      for (Index row = 0; row < product.rows; row += kMatvecRows) {
        Matvec part = product;
        part.x = {x[row], x.stride}, part.sums.data = product.sums[row];
        with_constant<kMatvecRows>(product.rows - row, [&](auto rows) {
          add_byte_dots<Arithmetic, rows()>(part, n, sign);
        });
      }
    }
  }
  subtract_zero_points(product, shift);
  return true;
}

}  // namespace
}  // namespace xdnn::cpu
