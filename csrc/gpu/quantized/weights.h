// Reading the weights of a `DequantizingMatmul` as floats. Rows and columns are the stored ones.
#pragma once

#include "common/problems/quantized_matmul.h"
#include "gpu/device/epilogue.h"
#include "gpu/device/offset_map.h"

namespace xdnn::gpu {

// A scale or a zero point, whose entries each cover a block of the weights.
class Blocks {
 public:
  Blocks(const DequantizingMatmul& problem, const Array& array)
      : data_(array.data),
        type_(array.type),
        stride_(data_ ? array.shape.back() : 1),
        height_(data_ ? problem.stored_rows() / larger(array.shape.end()[-2], 1) : 1),
        width_(problem.stored_columns() / larger(stride_, 1)) {}

  XDNN_INLINE explicit operator bool() const { return data_; }

  // For `count` columns from a multiple of four, in the matrix that starts at `start`.
  XDNN_DEVICE Float4 at(Index start, Index row, Index column, int count) const {
    height_.take(row);
    start += row * stride_;
    if (width_.value() == 1) return gather(data_, type_, start + column, 1, count);
    const int entries = width_.value() % 4 == 0 || stride_ == 1 ? 1 : count;
    Float4 v = {};
#pragma unroll 1
    for (int i = 0; i < entries; ++i) {
      Index entry = column + i;
      width_.take(entry);
      const float next = load(data_, type_, start + entry);
      v = {i == 0 ? next : v[0], i <= 1 ? next : v[1], i <= 2 ? next : v[2], next};
    }
    return v;
  }

 private:
  const Byte* data_;
  DType type_;
  Index stride_;
  Divisor64 height_, width_;
};

class Weights {
 public:
  // Where a matrix starts in the values, the scale and the zero point.
  using Matrices = OffsetMap<3>;

  // The matrices at each position on batch axes of these sizes.
  Weights(const DequantizingMatmul& problem, const Dimensions& batch, Stream& stream)
      : matrices(batch_axes(problem, batch), stream),
        rows(problem.stored_rows()),
        columns(problem.stored_columns()),
        values_(problem.values.data),
        stride_(problem.values.shape.back()),
        run_(2 * larger(problem.row_run, problem.column_run)),
        packing_(problem.row_run                  ? Packing::kRowRuns
                 : problem.column_run             ? Packing::kColumnRuns
                 : is_nibble(problem.values.type) ? Packing::kNeighbours
                                                  : Packing::kBytes),
        is_signed_(problem.values.type == DType::kI8 || problem.values.type == DType::kI4),
        whole_quads_(stride_ % 4 == 0 && is_aligned(values_, 4)),
        scale_(problem, problem.scale),
        zero_point_(problem, problem.zero_point) {}

  // `count` weights from a column that is a multiple of four, and zeros after them.
  XDNN_DEVICE Float4 at(const Matrices::Offsets& matrix, Index row, Index column, int count) const {
    Float4 v = integers(matrix[0], row, column, count);
    const Float4 scale = scale_.at(matrix[1], row, column, count);
    const Float4 zero = zero_point_ ? zero_point_.at(matrix[2], row, column, count) : Float4{};
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = i < count ? (v[i] - zero[i]) * scale[i] : 0;
    return v;
  }

  Matrices matrices;
  Index rows, columns;

 private:
  enum class Packing { kBytes, kNeighbours, kRowRuns, kColumnRuns };

  static std::vector<Matrices::Axis> batch_axes(const DequantizingMatmul& p,
                                                const Dimensions& sizes) {
    std::vector<Matrices::Axis> axes;
    for (int i = 0; i < p.batch_axes; ++i)
      axes.push_back({sizes[i], {p.values.stride(i), p.scale.stride(i), p.zero_point.stride(i)}});
    return axes;
  }

  // Turns a position on the axis that has runs into that of its byte, and returns its first bit.
  XDNN_DEVICE int find_in_run(Index& position) const {
    const Index half = run_.value() / 2, within = run_.take(position);
    position = position * half + (within < half ? within : within - half);
    return within < half ? 0 : 4;
  }

  // The first `count` of `kBytes` bytes, the first one lowest.
  template <int kBytes>
  XDNN_DEVICE std::uint32_t word_at(Index index, int count) const {
    using Word = std::conditional_t<kBytes == 4, std::uint32_t, std::uint16_t>;
    const Byte* bytes = global(values_) + index;
    if (whole_quads_) return *reinterpret_cast<const Word*>(bytes);
    std::uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kBytes; ++i) {
      if (i < count) word |= std::uint32_t{bytes[i]} << 8 * i;
    }
    return word;
  }

  XDNN_DEVICE Float4 integers(Index start, Index row, Index column, int count) const {
    const int first_bit = packing_ == Packing::kRowRuns      ? find_in_run(row)
                          : packing_ == Packing::kColumnRuns ? find_in_run(column)
                                                             : 0;
    const Index index = start + row * stride_ + column;
    const bool in_pairs = packing_ == Packing::kNeighbours;
    const std::uint32_t word =
        in_pairs ? word_at<2>(index >> 1, count / 2) : word_at<4>(index, count) >> first_bit;
    const int mask = packing_ == Packing::kBytes ? 255 : 15, sign = is_signed_ ? mask / 2 + 1 : 0;
    Float4 v;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      v[i] = float(((int(word >> i * (in_pairs ? 4 : 8)) & mask) ^ sign) - sign);
    return v;
  }

  const Byte* values_;
  Index stride_;
  Divisor64 run_;
  Packing packing_;
  bool is_signed_, whole_quads_;
  Blocks scale_, zero_point_;
};

}  // namespace xdnn::gpu
