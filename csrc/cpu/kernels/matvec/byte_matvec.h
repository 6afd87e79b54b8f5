// integer_matvec.h where one instruction multiplies four unsigned bytes by four signed ones. The
// weights are made the unsigned ones, since the correction for that needs only the sums of x.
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
inline void swap_order(const Matvec& m) {
  for (Index row = 0; row < m.rows; ++row) {
    for (Index n = 0; n < m.columns; n += kVectorBytes) {
      Words v[4];
      std::memcpy(v, m.sums[row] + 4 * n, sizeof v);
      transpose_whole_quads(v);
      std::memcpy(m.sums[row] + 4 * n, v, sizeof v);
    }
  }
}

// For contiguous rows of w: adds 4 * Quads of them to the sums. Beyond the depth, x is zero.
template <class Arithmetic, int Quads>
[[gnu::flatten, gnu::noinline]] void add_byte_rows(const Matvec m, Rows x, Index k, Words sign) {
  using Bytes = Vector<std::uint8_t>;
  const Index stride = m.w.row_stride, last = (m.depth - 1 - k) * stride;
  for_vectors<kVectorBytes>(m.columns, [&](Index first, auto count) {
    const Byte* w = m.w.at(k, first).data;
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
    for (Index i = 0; i < m.rows; ++i) {
      XDNN_UNROLL
      for (int n = 0; n < 4; ++n) {
        Byte* target = m.sums[i] + 4 * first + n * kVectorBytes;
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
[[gnu::flatten, gnu::noinline]] void add_byte_dots(const Matvec m, Index column, Words sign) {
  add_dots<Arithmetic, RowCount>(m, column, [&](const Byte* from, Index count) {
    return load_first<Words>(from, count) ^ sign;
  });
}

template <class Arithmetic>
bool byte_matvec(const Matvec& m) {
  alignas(kVectorBytes) std::int8_t bytes[kByteMatvecRows][kMatvecDepth];
  bool fits = m.rows <= kByteMatvecRows;
  for (Index row = 0; fits && row < m.rows; ++row) {
    std::int16_t beyond = 0;
    for (Index k = 0; k < m.depth; ++k) {
      const auto value = load<std::int16_t>(m.x[row] + 2 * k);
      bytes[row][k] = std::int8_t(value);
      beyond |= value ^ std::int8_t(value);
    }
    std::memset(bytes[row] + m.depth, 0, round_up(m.depth, kVectorBytes) - m.depth);
    fits = beyond == 0;
  }
  if (!fits) return false;

  const Rows x = {reinterpret_cast<Byte*>(bytes), kMatvecDepth};
  const std::uint32_t shift = m.w.type == DType::kI8 ? 128 : 0;
  const Words sign = splat(shift * 0x01010101);
  if (m.w.column_stride == 1) {
    swap_order(m);
    for (Index k = 0; k < m.depth; k += 16) add_byte_rows<Arithmetic, 4>(m, x, k, sign);
    swap_order(m);
  } else {
    for (Index n = 0; n < m.columns; n += 4) {
      for (Index row = 0; row < m.rows; row += kMatvecRows) {
        Matvec part = m;
        part.x = {x[row], x.stride}, part.sums.data = m.sums[row];
        with_constant<kMatvecRows>(
            m.rows - row, [&](auto rows) { add_byte_dots<Arithmetic, rows()>(part, n, sign); });
      }
    }
  }
  subtract_zero_points(m, shift);
  return true;
}

}  // namespace
}  // namespace xdnn::cpu
