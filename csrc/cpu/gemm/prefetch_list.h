// The cache lines that the next tiles will touch, for a microkernel to prefetch while it computes.
//
// The CPU's prefetchers follow long rows, but not the short pieces of several rows that a
// tile takes. Software prefetches must be spread out: if many come at once, most are dropped or
// stall.
#pragma once

#include <array>
#include <span>
#include <utility>

#include "cpu/kernels/contracts/views.h"
#include "cpu/runtime/memory.h"

namespace xdnn::cpu {

class PrefetchList {
 public:
  // These are only hints, so what does not fit is left out.
  void add(const Byte* data, Index bytes) {
    Index count = count_;
    for (Index i = 0; i < bytes && count < Index(lines_.size()); i += 64) {
      lines_[count++] = data + i;
      asm("");  // Most runs are too short to repay vectorizing this.
    }
    count_ = count;
  }

  void add_head(const Byte* row, Index bytes) { add(row, smaller(bytes, kHeadBytes)); }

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
