// One sum of a convolution, straight from its definition.
//
// The tensor-core kernels pad their weights with zeros. Zero times NaN or infinity is NaN, which
// then reaches outputs whose windows do not hold that value. So they use this to compute again each
// sum that is not finite.
#pragma once

#include "common/problems/convolution.h"
#include "cuda/shared/quads.h"
#include "cuda/shared/tiling.h"
#include "gpu/device/divisor.h"

namespace xdnn::cuda {

// For a forward pass or a data gradient that `OutputTiling` can hold.
struct Direct {
  const Byte *source, *weights;
  DType type;
  bool forward;
  int groups, terms;        // The second counts a group's channels in the source.
  Divisor32 group_columns;  // And this those in the result.
  Divisor64 pixels;         // Of one image of the result.
  struct Axis {
    Divisor32 result, stride;
    int source, kernel, dilation, padding;
  } axes[kSpatialAxes];

  Direct() = default;
  explicit Direct(const Convolution& problem)
      : source(problem.lhs.data),
        weights(problem.rhs.data),
        type(problem.lhs.type),
        forward(problem.pass == Pass::kForward),
        groups(int(problem.groups)),
        terms(int(forward ? problem.channels : problem.features)),
        group_columns(forward ? problem.features : problem.channels) {
    Index count = 1;
    for (int i = 0; i < kSpatialAxes; ++i) {
      const SpatialAxis& a = problem.axes[i];
      axes[i] = {forward ? a.output : a.input,
                 a.stride,
                 int(forward ? a.input : a.output),
                 int(a.kernel),
                 int(a.dilation),
                 int(a.padding)};
      count *= axes[i].result.value;
    }
    pixels = Divisor64(count);
  }

  // A pixel of the result.
  struct Place {
    Index image;
    int at[kSpatialAxes];
  };

  XDNN_DEVICE Place place(Index row) const {
    int d = int(pixels.take(row));
    const int w = axes[2].result.take(d), h = axes[1].result.take(d);
    return {row, {d, h, w}};
  }

  // Where a tap reads the source along an axis, or -1.
  XDNN_DEVICE int read_position(const Place& place, int i, int tap) const {
    const int reach = tap * axes[i].dilation - axes[i].padding;
    int read = forward ? place.at[i] * axes[i].stride.value + reach : place.at[i] - reach;
    if (read < 0 || (!forward && axes[i].stride.take(read) != 0)) return -1;
    return read < axes[i].source ? read : -1;
  }

  XDNN_DEVICE Index first_term(const Place& place, int d, int h, int w) const {
    const Index pixel =
        ((place.image * axes[0].source + d) * axes[1].source + h) * axes[2].source + w;
    return pixel * (groups * terms);
  }

  // The index in the source of a pixel in the window, or -1 if that holds only padding.
  XDNN_DEVICE Index any_pixel(const Place& place) const {
    int read[kSpatialAxes];
#pragma unroll
    for (int i = 0; i < kSpatialAxes; ++i) {
      read[i] = -1;
#pragma unroll 1
      for (int tap = 0; tap < axes[i].kernel && read[i] < 0; ++tap)
        read[i] = read_position(place, i, tap);
    }
    return (read[0] | read[1] | read[2]) < 0 ? -1 : first_term(place, read[0], read[1], read[2]);
  }

  XDNN_DEVICE float sum(const Place& place, int column) const {
    int own = column;
    const int within = group_columns.take(own), group = own;
    const int channels = forward ? terms : group_columns.value;
    const Index width = Index{groups} * (forward ? group_columns.value : terms);
    Index weight = forward ? column : within * width + group * terms;
    float total = 0;
#pragma unroll 1
    for (int line = 0; line < axes[0].kernel * axes[1].kernel && !isnan(total); ++line) {
      const int d = read_position(place, 0, line / axes[1].kernel);
      const int h = read_position(place, 1, line % axes[1].kernel);
#pragma unroll 1
      for (int tap = 0; tap < axes[2].kernel; ++tap, weight += width * channels) {
        const int w = read_position(place, 2, tap);
        if ((d | h | w) < 0) continue;
        const Index first = first_term(place, d, h, w) + group * terms;
#pragma unroll 1
        for (int i = 0; i < terms; ++i) {
          total = fmaf(gpu::load(source, type, first + i),
                       gpu::load(weights, type, weight + (forward ? i * width : i)), total);
        }
      }
    }
    return total;
  }

  // Computes again those of `count` neighbouring sums that are not finite. One that has a NaN among
  // its terms is right as it is, so a look at one term spares an input full of NaN nearly all work.
  XDNN_DEVICE void repair_row(float* sums, int count, Index row, int column) const {
    const Place at = place(row);
    const Index pixel = any_pixel(at);
    int nan_group = -1;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int group = group_columns.quotient(column + i);
      if (group == nan_group || is_finite(sums[i])) continue;
      if (pixel >= 0 && isnan(gpu::load(source, type, pixel + group * terms)))
        nan_group = group;
      else
        sums[i] = sum(at, column + i);
    }
  }

  // The same for the arguments of `InlineEpilogue::finish`.
  template <int kWidth, int kCount, class Row>
  XDNN_DEVICE void repair(Float4 (&v)[kCount], Index first_row, int column, Row row) const {
    if (are_finite(v)) return;
    float parked[4 * kCount];
    park(parked, v);
#pragma unroll 1
    for (int i = 0; i < kCount / kWidth; ++i) {
      if (const int row_offset = row(i); row_offset >= 0)
        repair_row(parked + 4 * kWidth * i, 4 * kWidth, first_row + row_offset, column);
    }
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) v[i / 4][i % 4] = parked[i];
  }
};

}  // namespace xdnn::cuda
