// One sum of a convolution, straight from its definition.
//
// The tensor-core kernels pad their weights with zeros. Zero times NaN or infinity is NaN, which
// then reaches outputs whose windows do not hold that value. So they use this to compute again each
// sum that is not finite.
#pragma once

#include "common/problems/convolution.h"
#include "cuda/shared/quads.h"

namespace xdnn::cuda {

XDNN_DEVICE bool is_finite(float x) { return fabsf(x) < INFINITY; }

// For a forward pass or a data gradient that `OutputTiling` can hold.
struct Direct {
  const Byte *source, *weights;
  DType type;
  bool forward;
  int groups, channels, features;
  struct Axis {
    int source, result, kernel, stride, dilation, padding;
  } axes[kSpatialAxes];

  Direct() = default;
  explicit Direct(const Convolution& problem)
      : source(problem.lhs.data),
        weights(problem.rhs.data),
        type(problem.lhs.type),
        forward(problem.pass == Pass::kForward),
        groups(int(problem.groups)),
        channels(int(problem.channels)),
        features(int(problem.features)) {
    for (int i = 0; i < kSpatialAxes; ++i) {
      const SpatialAxis& a = problem.axes[i];
      axes[i] = {int(forward ? a.input : a.output),
                 int(forward ? a.output : a.input),
                 int(a.kernel),
                 int(a.stride),
                 int(a.dilation),
                 int(a.padding)};
    }
  }

  // Where a tap reads the source for a position of the result, or -1.
  XDNN_DEVICE int read_position(const Axis& axis, int position, int tap) const {
    const int reach = tap * axis.dilation - axis.padding;
    if (!forward && (position - reach) % axis.stride != 0) return -1;
    const int read = forward ? position * axis.stride + reach : (position - reach) / axis.stride;
    return read >= 0 && read < axis.source ? read : -1;
  }

  XDNN_DEVICE float sum(Index row, int column) const {
    const int pixels = axes[0].result * axes[1].result * axes[2].result, pixel = int(row % pixels);
    const int line = pixel / axes[2].result;
    const int terms = forward ? channels : features,
              group = column / (forward ? features : channels);
    const Index width = Index{groups} * features, term_stride = forward ? width : 1;
    const Index first_weight = forward ? column : column % channels * width + group * features;
    float total = 0;
#pragma unroll 1
    for (int tap = 0; tap < axes[0].kernel * axes[1].kernel * axes[2].kernel; ++tap) {
      const int tap_line = tap / axes[2].kernel;
      const int d = read_position(axes[0], line / axes[1].result, tap_line / axes[1].kernel);
      const int h = read_position(axes[1], line % axes[1].result, tap_line % axes[1].kernel);
      const int w = read_position(axes[2], pixel % axes[2].result, tap % axes[2].kernel);
      if ((d | h | w) < 0) continue;
      const Index read =
          ((row / pixels * axes[0].source + d) * axes[1].source + h) * axes[2].source + w;
#pragma unroll 1
      for (int i = 0; i < terms; ++i) {
        total =
            fmaf(gpu::load(source, type, (read * groups + group) * terms + i),
                 gpu::load(weights, type, first_weight + tap * width * channels + i * term_stride),
                 total);
      }
    }
    return total;
  }

  // Computes again those sums that are not finite. The arguments are those of
  // `InlineEpilogue::finish`.
  template <int kWidth, int kCount, class Row>
  XDNN_DEVICE void repair(Float4 (&v)[kCount], Index first_row, int column, Row row) const {
    float total = 0;
#pragma unroll
    for (const Float4& quad : v) total += (quad[0] + quad[1]) + (quad[2] + quad[3]);
    if (is_finite(total)) return;
    float parked[4 * kCount];
    park(parked, v);
#pragma unroll 1
    for (int i = 0; i < 4 * kCount; ++i) {
      const int row_offset = row(i / (4 * kWidth));
      if (row_offset >= 0 && !is_finite(parked[i]))
        parked[i] = sum(first_row + row_offset, column + i % (4 * kWidth));
    }
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) v[i / 4][i % 4] = parked[i];
  }
};

}  // namespace xdnn::cuda
