// A few rows times a matrix that is read once, in place: the limit is the memory, so packing would
// double the time.
#pragma once

#include "cpu/kernels/matvec/integer_matvec.h"

namespace xdnn::cpu {
namespace {

// For contiguous rows of w: adds `Depth` of them to the sums.
template <DType Type, int RowCount, int Depth>
XDNN_INLINE void add_scaled_rows(const Matvec& m, Index k) {
  const Byte* w = m.w.at(k, 0).data;
  const Index stride = m.w.row_stride * size_of(Type);
  for_vectors<kLanes<float>>(m.columns, [&](Index first, auto count) {
    Floats weights[Depth];
    const auto zeros = is_byte(Type) ? load_zeros<float>(m.w.at(0, first), count) : Floats{};
    XDNN_UNROLL
    for (int i = 0; i < Depth; ++i) {
      weights[i] = load_as<float, Type>(w + i * stride + first * size_of(Type), count) - zeros;
    }
    XDNN_UNROLL
    for (int row = 0; row < RowCount; ++row) {
      Floats sum = weights[0] * load<float>(m.x[row] + k * 4);
      XDNN_UNROLL
      for (int i = 1; i < Depth; ++i) sum += weights[i] * load<float>(m.x[row] + (k + i) * 4);
      store(m.sums[row] + first * 4, load<Floats>(m.sums[row] + first * 4) + sum);
    }
  });
}

// For contiguous columns of w: adds four dot products to each row of sums.
template <DType Type, int RowCount>
XDNN_INLINE void add_dot_products(const Matvec& m, Index column) {
  Floats sums[RowCount][4] = {};
  const Byte* w[4];
  float zeros[4];
  for (int n = 0; n < 4; ++n) {
    const Matrix own = m.w.at(0, smaller(column + n, m.columns - 1));
    w[n] = own.data;
    zeros[n] = is_byte(Type) && own.zero ? float(*own.zero) : 0;
  }
  for_vectors<kLanes<float>>(m.depth, [&](Index k, auto count) {
    XDNN_UNROLL
    for (int n = 0; n < 4; ++n) {
      if constexpr (is_byte(Type)) prefetch_ahead(w[n] + k, 4 * m.w.column_stride);
      auto weights = load_as<float, Type>(w[n] + k * size_of(Type), count);
      if constexpr (is_byte(Type)) weights -= zeros[n];
      XDNN_UNROLL
      for (int row = 0; row < RowCount; ++row)
        sums[row][n] += weights * load<Floats>(m.x[row] + k * 4);
    }
  });
  XDNN_UNROLL
  for (int row = 0; row < RowCount; ++row) {
    Byte* totals = m.sums[row] + column * 4;
    store(totals, load<Vector<float, 4>>(totals) + sum_lanes<float>(sums[row]));
  }
}

template <DType Type, int RowCount>
[[gnu::flatten, gnu::noinline]] void matvec_rows(const Matvec m) {
  if (m.w.column_stride != 1) {
    for (Index n = 0; n < m.columns; n += 4) add_dot_products<Type, RowCount>(m, n);
    return;
  }
  Index k = 0;
  for (; k + kMatvecSegment <= m.depth; k += kMatvecSegment)
    add_scaled_rows<Type, RowCount, kMatvecSegment>(m, k);
  for (; k < m.depth; ++k) add_scaled_rows<Type, RowCount, 1>(m, k);
}

void matvec(const Matvec& m) {
  if (m.integers) return integer_matvec(m);
  with_type(m.w.type, [&](auto tag) {
    constexpr DType kType = tag();
    if constexpr (kType != DType::kF64 && kType != DType::kI32) {
      with_constant<kMatvecRows>(m.rows, [&](auto rows) { matvec_rows<kType, rows()>(m); });
    }
  });
}

}  // namespace
}  // namespace xdnn::cpu
