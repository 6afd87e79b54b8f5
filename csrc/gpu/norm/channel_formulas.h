// What batch norm and group norm compute for each group or channel, between their passes over x.
// The general kernels and those tuned for CUDA share it, so that either can differentiate the
// other.
#pragma once

#include "gpu/device/floats.h"

namespace xdnn::gpu {

// The mean is `mean + rest`: one f32 is too coarse for a mean far above the spread.
struct GroupStatistics {
  float mean, rest, variance;

  // From the means of `x - origin` and of its square.
  static XDNN_DEVICE GroupStatistics around(float origin, float deviation, float square) {
    const float mean = origin + deviation;
    const float variance = !is_finite(deviation) ? kNan
                           : is_finite(square)   ? square - deviation * deviation
                                                 : square;
    return {mean, deviation - (mean - origin), variance < 0 ? 0 : variance};
  }
};

struct StatisticsArrays {
  float *mean, *rest, *variance;

  XDNN_DEVICE GroupStatistics load(Index group) const {
    return {global(mean)[group], global(rest)[group], global(variance)[group]};
  }

  XDNN_DEVICE void store(Index group, GroupStatistics statistics) const {
    global(mean)[group] = statistics.mean, global(rest)[group] = statistics.rest;
    global(variance)[group] = statistics.variance;
  }
};

// The deviation that x is divided by is `root + epsilon_outside`.
struct Spread {
  float root, inverse;

  static XDNN_DEVICE Spread of(float variance, float epsilon, float epsilon_outside) {
    const float root = Math::sqrt(variance + epsilon);
#ifdef __CUDACC__
    return {root, __frcp_rn(root + epsilon_outside)};  // Also where divisions are approximate.
#else
    return {root, 1 / (root + epsilon_outside)};
#endif
  }
};

// Normalises one channel. Both passes compute these bits, and so agree on which side of a kink a
// value lies.
struct Affine {
  float centre, factor, shift;

  static XDNN_DEVICE Affine of(GroupStatistics statistics, Spread spread, float scale, float bias) {
    const float factor = spread.inverse * scale;
    return {statistics.mean, factor, multiply_add(-statistics.rest, factor, bias)};
  }

  XDNN_DEVICE float operator()(float x) const { return multiply_add(x - centre, factor, shift); }
};

// The part of a group's dx that comes through its statistics.
struct alignas(8) Correction {
  float slope, offset;

  // From the sums of `dscale * scale` and of `dbias * scale` over a group of `size` values.
  static XDNN_DEVICE Correction of(float products, float gradients, float dmean, float dvariance,
                                   float rest, Spread spread, float size) {
    const float through_root = spread.root == 0 ? 0 : products * spread.inverse / spread.root;
    const float slope = (2 * dvariance - through_root) / size;
    return {slope, (dmean - gradients * spread.inverse) / size - slope * rest};
  }

  // dx, where g is the cotangent of the activation's input.
  XDNN_DEVICE float operator()(const Affine& affine, float x, float g) const {
    return multiply_add(g, affine.factor, multiply_add(x - affine.centre, slope, offset));
  }
};

}  // namespace xdnn::gpu
