// matvec.h for integers. The weights are widened to 16 bits, where one instruction multiplies a
// pair along the depth. Sums are unsigned so that they wrap.
#pragma once

#include "cpu/kernels/gemm/register_tiles.h"
#include "cpu/kernels/simd/numbers.h"

namespace xdnn::cpu {
namespace {

using Shorts = Vector<std::int16_t>;
constexpr int kShortLanes = kLanes<std::int16_t>;

template <DType Type>
XDNN_INLINE Shorts load_shorts(const Byte* from, Index count) {
  using T = std::conditional_t<Type == DType::kI8, std::int8_t, std::uint8_t>;
  return Simd::widen_to_shorts<T>(load_first<Vector<T, kShortLanes>>(from, count));
}

// The quads of a and b in turn, from the low or the high half of each.
template <bool High, int... Lane>
XDNN_INLINE Words zip_quads(Words a, Words b, std::integer_sequence<int, Lane...>) {
  constexpr auto source = [](int lane) {
    return lane / 8 * 4 + lane % 4 + lane / 4 % 2 * kWordLanes;
  };
  return __builtin_shufflevector(a, b, source(Lane + High * kWordLanes)...);
}

// For contiguous rows of w: adds `Depth` of them to the sums.
template <DType Type, int RowCount, int Depth>
XDNN_INLINE void add_integer_rows(const Matvec& m, Index k) {
  constexpr int kPairs = (Depth + 1) / 2;
  constexpr auto kAll = std::make_integer_sequence<int, kWordLanes>{};
  const Byte* w = m.w.at(k, 0).data;
  const Index stride = m.w.row_stride;
  for_vectors<kShortLanes>(m.columns, [&](Index first, auto count) {
    const auto weights = [&](int i) {
      if (i >= Depth) return Shorts{};
      prefetch_ahead(w + i * stride + first, Depth * stride);
      return load_shorts<Type>(w + i * stride + first, count);
    };
    Words low[kPairs], high[kPairs];
    XDNN_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const Shorts even = weights(2 * i), odd = weights(2 * i + 1);
      low[i] = Words(zip<false, 8>(even, odd));
      high[i] = Words(zip<true, 8>(even, odd));
    }
    XDNN_UNROLL
    for (int row = 0; row < RowCount; ++row) {
      Words a = {}, b = {};
      XDNN_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const Words x = splat(load<std::uint32_t>(m.x[row] + 2 * k + 4 * i));
        a = I16Arithmetic::add_product(a, x, low[i]);
        b = I16Arithmetic::add_product(b, x, high[i]);
      }
      Byte* sums = m.sums[row] + first * 4;
      store(sums, load<Words>(sums) + zip_quads<false>(a, b, kAll));
      if (count <= kWordLanes) continue;
      store(sums + kVectorBytes, load<Words>(sums + kVectorBytes) + zip_quads<true>(a, b, kAll));
    }
  });
}

// For contiguous columns of w: adds four dot products to each row of sums.
template <class Arithmetic, int RowCount, class LoadWeights>
XDNN_INLINE void add_dots(const Matvec& m, Index column, LoadWeights load_weights) {
  constexpr Index kSize = size_of(Arithmetic::kA);
  Words sums[RowCount][4] = {};
  const Byte* w[4];
  for (int n = 0; n < 4; ++n) w[n] = m.w.at(0, smaller(column + n, m.columns - 1)).data;
  for_vectors<kVectorBytes / kSize>(m.depth, [&](Index k, auto count) {
    XDNN_UNROLL
    for (int n = 0; n < 4; ++n) {
      prefetch_ahead(w[n] + k, 4 * m.w.column_stride);
      const Words weights = load_weights(w[n] + k, count);
      XDNN_UNROLL
      for (int row = 0; row < RowCount; ++row) {
        const Words x = load<Words>(m.x[row] + k * kSize);
        sums[row][n] = Arithmetic::add_product(sums[row][n], weights, x);
      }
    }
  });
  XDNN_UNROLL
  for (int row = 0; row < RowCount; ++row) {
    Byte* totals = m.sums[row] + column * 4;
    store(totals, load<Vector<std::uint32_t, 4>>(totals) + sum_lanes<std::uint32_t>(sums[row]));
  }
}

// A column's zero point is the same throughout its sum. `shift` was added to the weights.
inline void subtract_zero_points(const Matvec& m, std::uint32_t shift = 0) {
  for (Index row = 0; row < m.rows; ++row) {
    std::uint32_t total = 0;
    for (Index k = 0; k < m.depth; ++k) total += load<std::int16_t>(m.x[row] + 2 * k);
    for_vectors<kWordLanes>(m.columns, [&](Index n, Index count) {
      const Words zeros = Words(load_zeros<std::int32_t>(m.w.at(0, n), count)) + shift;
      store(m.sums[row] + 4 * n, load<Words>(m.sums[row] + 4 * n) - total * zeros);
    });
  }
}

template <DType Type, int RowCount>
[[gnu::flatten, gnu::noinline]] void integer_matvec_rows(const Matvec m) {
  if (m.w.column_stride != 1) {
    const auto widened = [](const Byte* from, Index count) {
      return Words(load_shorts<Type>(from, count));
    };
    for (Index n = 0; n < m.columns; n += 4) add_dots<I16Arithmetic, RowCount>(m, n, widened);
    return;
  }
  constexpr int kDepth = RowCount == 1 ? 4 : 16;
  Index k = 0;
  for (; k + kDepth <= m.depth; k += kDepth) add_integer_rows<Type, RowCount, kDepth>(m, k);
  for (; k < m.depth; ++k) add_integer_rows<Type, RowCount, 1>(m, k);
}

inline void integer_matvec(const Matvec& m) {
  with_constant<kMatvecRows>(m.rows, [&](auto rows) {
    (m.w.type == DType::kI8 ? integer_matvec_rows<DType::kI8, rows()>
                            : integer_matvec_rows<DType::kU8, rows()>)(m);
  });
  if (m.w.zero) subtract_zero_points(m);
}

}  // namespace
}  // namespace xdnn::cpu
