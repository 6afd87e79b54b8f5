// Views of memory that the loops hand to the kernels.
//
// This folder is the contract between the loops, which are compiled once, and the kernels, which
// are compiled for each instruction set. Only plain structs cross it. Strides and offsets are in
// bytes unless a comment says otherwise.
#pragma once

#include "common/types.h"

namespace xdnn::cpu {

// No instruction set has longer vectors.
inline constexpr Index kMaxVectorBytes = 64;

// A strided view whose real values are `data - zero`. Its strides are in elements.
struct Matrix {
  const Byte* data;
  DType type;
  Index row_stride, column_stride;
  const std::int32_t* zero = nullptr;
  Index zero_row_stride = 0, zero_column_stride = 0;

  XDNN_INLINE Matrix at(Index row, Index column) const {
    Matrix moved = *this;
    moved.data += (row * row_stride + column * column_stride) * size_of(type);
    if (zero) moved.zero += row * zero_row_stride + column * zero_column_stride;
    return moved;
  }

  XDNN_INLINE Matrix transposed() const {
    return {data, type, column_stride, row_stride, zero, zero_column_stride, zero_row_stride};
  }
};

// Rows of contiguous values.
struct Rows {
  Byte* data;
  Index stride;

  XDNN_INLINE Byte* operator[](Index row) const { return data + row * stride; }
};

}  // namespace xdnn::cpu
