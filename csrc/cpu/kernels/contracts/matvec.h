// The contract of the matrix-vector kernels, which multiply a few rows by a matrix without packing.
#pragma once

#include "cpu/kernels/contracts/views.h"

namespace xdnn::cpu {

inline constexpr Index kMatvecRows = 4, kByteMatvecRows = 8, kMatvecDepth = 4096;

// This many contiguous rows of a float w are added up before they join the sums.
inline constexpr int kMatvecSegment = 8;

// sums[m, n] += x[m, k] * w[k, n], with w converted as it is read in place. One of w's strides is
// 1. x and sums are f32, or int16 and int32 if `integers`; their rows are padded to
// kMaxVectorBytes, x's with zeros.
struct Matvec {
  Rows x, sums;
  Matrix w;
  Index rows, depth, columns;
  bool integers;
};

// A faster kernel for integers. If some value of x does not fit int8, it does nothing and returns
// false. The rows of the sums are padded to kMaxVectorBytes columns.
using ByteMatvec = bool(const Matvec&);

}  // namespace xdnn::cpu
