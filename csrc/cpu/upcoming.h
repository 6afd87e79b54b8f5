// The cache lines that the next tiles will touch, for a microkernel to request while it computes.
//
// The processor's prefetchers follow long rows, but not the short pieces of several rows that a
// tile takes. And requests must be spread out: in a burst, most are dropped or stall.
#pragma once

#include <array>
#include <span>
#include <utility>

#include "cpu/kernels/contract.h"

namespace xdnn::cpu {

class Upcoming {
 public:
  // These are only hints, so what does not fit is left out.
  void add(const Byte* data, Index bytes) {
    const Index count = smaller(ceil_div(bytes, 64), Index(lines_.size()) - count_);
    const Byte** lines = lines_.data() + count_;
    for (Index i = 0; i < count; ++i) lines[i] = data + i * 64;
    count_ += count;
  }

  // The processor finds the rest of a long row by itself.
  void add_head(const Byte* row, Index bytes) { add(row, smaller(bytes, 1024)); }

  // For a matrix with contiguous rows.
  void add(const Matrix& matrix, Index rows, Index columns) {
    const Index size = size_of(matrix.type);
    if (columns == matrix.row_stride) return add(matrix.data, rows * columns * size);
    for (Index row = 0; row < rows; ++row) add(matrix.at(row, 0).data, columns * size);
  }

  // Valid until the next `add`.
  std::span<const Byte* const> take() { return std::span(lines_).first(std::exchange(count_, 0)); }

 private:
  std::array<const Byte*, 1024> lines_;
  Index count_ = 0;
};

}  // namespace xdnn::cpu
