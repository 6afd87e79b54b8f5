// The matrix-vector kernel for integers. The weights are widened to 16 bits, where one instruction
// multiplies and adds a pair along K. Sums are unsigned so that they wrap.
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
XDNN_INLINE void add_integer_rows(const Matvec& product, Index k) {
  constexpr int kPairs = (Depth + 1) / 2;
  constexpr auto kAll = std::make_integer_sequence<int, kWordLanes>{};
  const Byte* w = product.w.at(k, 0).data;
  const Index stride = product.w.row_stride;
  for_vectors<kShortLanes>(product.columns, [&](Index first, auto count) {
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
        const Words x = splat(load<std::uint32_t>(product.x[row] + 2 * k + 4 * i));
        a = I16Arithmetic::add_product(a, x, low[i]);
        b = I16Arithmetic::add_product(b, x, high[i]);
      }
      Byte* sums = product.sums[row] + first * 4;
      store(sums, load<Words>(sums) + zip_quads<false>(a, b, kAll));
      if (count <= kWordLanes) continue;
      store(sums + kVectorBytes, load<Words>(sums + kVectorBytes) + zip_quads<true>(a, b, kAll));
    }
  });
}

// For contiguous columns of w: adds four dot products to each row of sums.
template <class Arithmetic, int RowCount, class LoadWeights>
XDNN_INLINE void add_dots(const Matvec& product, Index column, LoadWeights load_weights) {
  constexpr Index kSize = size_of(Arithmetic::kA);
  Words sums[RowCount][4] = {};
  const Byte* w[4];
  for (int n = 0; n < 4; ++n) w[n] = product.w.at(0, smaller(column + n, product.columns - 1)).data;
  for_vectors<kVectorBytes / kSize>(product.depth, [&](Index k, auto count) {
    XDNN_UNROLL
    for (int n = 0; n < 4; ++n) {
      prefetch_ahead(w[n] + k, 4 * product.w.column_stride);
      const Words weights = load_weights(w[n] + k, count);
      XDNN_UNROLL
      for (int row = 0; row < RowCount; ++row) {
        const Words x = load<Words>(product.x[row] + k * kSize);
        sums[row][n] = Arithmetic::add_product(sums[row][n], weights, x);
      }
    }
  });
  XDNN_UNROLL
  for (int row = 0; row < RowCount; ++row) {
    Byte* totals = product.sums[row] + column * 4;
    store(totals, load<Vector<std::uint32_t, 4>>(totals) + sum_lanes<std::uint32_t>(sums[row]));
  }
}

// Corrects the sums for w's zero points, each of which is constant along K, and for a `shift` that
// was added to the weights.
inline void subtract_zero_points(const Matvec& product, std::uint32_t shift = 0) {
  for (Index row = 0; row < product.rows; ++row) {
    std::uint32_t total = 0;
    for (Index k = 0; k < product.depth; ++k) total += load<std::int16_t>(product.x[row] + 2 * k);
    for_vectors<kWordLanes>(product.columns, [&](Index n, Index count) {
      const Words zeros = Words(load_zeros<std::int32_t>(product.w.at(0, n), count)) + shift;
      store(product.sums[row] + 4 * n, load<Words>(product.sums[row] + 4 * n) - total * zeros);
    });
  }
}

template <DType Type, int RowCount>
[[gnu::flatten, gnu::noinline]] void integer_matvec_rows(const Matvec product) {
  if (product.w.column_stride != 1) {
    const auto widened = [](const Byte* from, Index count) {
      return Words(load_shorts<Type>(from, count));
    };
    for (Index n = 0; n < product.columns; n += 4)
      add_dots<I16Arithmetic, RowCount>(product, n, widened);
    return;
  }
  constexpr int kDepth = RowCount == 1 ? 4 : 16;
  Index k = 0;
  for (; k + kDepth <= product.depth; k += kDepth)
    add_integer_rows<Type, RowCount, kDepth>(product, k);
  for (; k < product.depth; ++k) add_integer_rows<Type, RowCount, 1>(product, k);
}

inline void integer_matvec(const Matvec& product) {
  with_constant<kMatvecRows>(product.rows, [&](auto rows) {
    (product.w.type == DType::kI8 ? integer_matvec_rows<DType::kI8, rows()>
                                  : integer_matvec_rows<DType::kU8, rows()>)(product);
  });
  if (product.w.zero) subtract_zero_points(product);
}

}  // namespace
}  // namespace xdnn::cpu
