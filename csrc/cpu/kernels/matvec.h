// A few rows times a matrix that is read once, in place: the limit is the memory, so packing would
// double the time.
#pragma once

#include "cpu/kernels/numbers.h"

namespace xdnn::cpu {
namespace {

// Integer sums are unsigned so that they wrap.
template <class Real>
using SumOf = std::conditional_t<std::is_integral_v<Real>, std::uint32_t, Real>;

// For contiguous rows of w: adds `Depth` of them to the sums.
template <class Real, DType Type, int RowCount, int Depth>
XDNN_INLINE void add_scaled_rows(const Matvec& m, Index k) {
  using Sum = SumOf<Real>;
  using V = Vector<Sum>;
  const Byte* w = m.w.at(k, 0).data;
  const Index stride = m.w.row_stride * size_of(Type);
  for_vectors<kLanes<Real>>(m.columns, [&](Index first, auto count) {
    V weights[Depth];
    const auto zeros = is_byte(Type) ? load_zeros<Real>(m.w.at(0, first), count) : Vector<Real>{};
    XDNN_UNROLL
    for (int i = 0; i < Depth; ++i) {
      weights[i] = V(load_as<Real, Type>(w + i * stride + first * size_of(Type), count) - zeros);
    }
    XDNN_UNROLL
    for (int row = 0; row < RowCount; ++row) {
      V sum = weights[0] * load<Sum>(m.x[row] + k * 4);
      XDNN_UNROLL
      for (int i = 1; i < Depth; ++i) sum += weights[i] * load<Sum>(m.x[row] + (k + i) * 4);
      store(m.sums[row] + first * 4, load<V>(m.sums[row] + first * 4) + sum);
    }
  });
}

// For contiguous columns of w: adds four dot products to each row of sums.
template <class Real, DType Type, int RowCount>
XDNN_INLINE void add_dot_products(const Matvec& m, Index column) {
  using Sum = SumOf<Real>;
  using V = Vector<Sum>;
  V sums[RowCount][4] = {};
  const Byte* w[4];
  Real zeros[4];
  for (int n = 0; n < 4; ++n) {
    const Matrix own = m.w.at(0, smaller(column + n, m.columns - 1));
    w[n] = own.data;
    zeros[n] = is_byte(Type) && own.zero ? Real(*own.zero) : 0;
  }
  for_vectors<kLanes<Real>>(m.depth, [&](Index k, auto count) {
    XDNN_UNROLL
    for (int n = 0; n < 4; ++n) {
      auto weights = load_as<Real, Type>(w[n] + k * size_of(Type), count);
      if constexpr (is_byte(Type)) weights -= zeros[n];
      XDNN_UNROLL
      for (int row = 0; row < RowCount; ++row)
        sums[row][n] += V(weights) * load<V>(m.x[row] + k * 4);
    }
  });
  XDNN_UNROLL
  for (int row = 0; row < RowCount; ++row) {
    Byte* totals = m.sums[row] + column * 4;
    store(totals, load<Vector<Sum, 4>>(totals) + sum_lanes<Sum>(sums[row]));
  }
}

template <class Real, DType Type, int RowCount>
[[gnu::flatten, gnu::noinline]] void matvec_rows(const Matvec m) {
  if (m.w.column_stride != 1) {
    for (Index n = 0; n < m.columns; n += 4) add_dot_products<Real, Type, RowCount>(m, n);
    return;
  }
  constexpr int kDepth = 8;
  Index k = 0;
  for (; k + kDepth <= m.depth; k += kDepth) add_scaled_rows<Real, Type, RowCount, kDepth>(m, k);
  for (; k < m.depth; ++k) add_scaled_rows<Real, Type, RowCount, 1>(m, k);
}

void matvec(const Matvec& m) {
  with_type(m.w.type, [&](auto tag) {
    constexpr DType kType = tag();
    if constexpr (kType != DType::kF64 && kType != DType::kI32) {
      with_constant<kMatvecRows>(m.rows, [&](auto rows) {
        if constexpr (is_byte(kType)) {
          if (m.integers) return matvec_rows<std::int32_t, kType, rows()>(m);
        }
        matvec_rows<float, kType, rows()>(m);
      });
    }
  });
}

}  // namespace
}  // namespace xdnn::cpu
