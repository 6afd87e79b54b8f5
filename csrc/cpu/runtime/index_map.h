// Flat indices that run over several axes: their offsets, and their digits.
#pragma once

#include "common/array.h"
#include "common/step_operand.h"

namespace xdnn::cpu {

class IndexMap {
 public:
  IndexMap() = default;

  // Over the axes [first, end) of `shape`; `stride(axis)` gives their strides.
  template <class Stride>
  IndexMap(const Dimensions& shape, int first, int end, Stride stride)
      : axes_(row_axes(shape, first, end, stride)) {}

  // For an array that broadcasts along the first `end` axes of `shape`.
  IndexMap(const Dimensions& shape, int end, const Array& array)
      : IndexMap(shape, 0, end, [&](int axis) { return array.stride(axis); }) {}

  Index operator()(Index index) const { return view(nullptr, DType::kF32, 0).row_offset(index); }

  // Whether the offset is a multiple of the index.
  bool is_linear() const { return axes_.empty() || (axes_[0].divisor == 1 && axes_[0].size == 0); }

  // It points into this map, which must then stay where it is.
  StepOperand view(const Byte* data, DType type, Index column_stride) const {
    return {data, axes_.data(), column_stride, int(axes_.size()), type};
  }

 private:
  RowAxes axes_;
};

struct Interval {
  Index first, end;

  Index size() const { return end - first; }
  bool operator==(const Interval&) const = default;
};

// One of `parts` even shares.
inline Interval share(Interval all, Index part, Index parts) {
  return {all.first + all.size() * part / parts, all.first + all.size() * (part + 1) / parts};
}

// Splits a flat index into digits, the fastest first.
class Digits {
 public:
  explicit Digits(Index value) : rest_(value) {}

  Index take(Index base) {
    const Index digit = rest_ % base;
    rest_ /= base;
    return digit;
  }

  Index rest() const { return rest_; }

 private:
  Index rest_;
};

// One of the blocks of `size` that make up `total`.
inline Interval block_of(Index index, Index total, Index size) {
  return {index * size, smaller(index * size + size, total)};
}

// Takes the digit that says which block of `size`, out of `total`, is meant.
inline Interval take_block(Digits& digits, Index total, Index size) {
  return block_of(digits.take(ceil_div(total, size)), total, size);
}

}  // namespace xdnn::cpu
