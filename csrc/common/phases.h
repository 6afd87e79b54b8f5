// The stride phases of a data gradient, along one axis.
//
// Position p of x gets a term from tap t only if `p + padding - t * dilation` is a multiple of the
// stride. So all positions with one remainder modulo the stride use the same taps, and together
// they are a convolution of y with stride 1: a phase. With stride 2, 3 taps and no padding, the
// even positions use taps 2 and 0, and the odd ones use tap 1.
#pragma once

#include <numeric>

#include "common/problems/convolution.h"

namespace xdnn {

// Output o of a phase is position `remainder + o * stride` of x. Its tap i is tap
// `last_tap - i * tap_period` of the weights, and reads position `start + o + i * source_step` of
// y. The taps run backwards so that y is read forwards.
struct StridePhase {
  Index remainder;
  Index taps = 0, last_tap = -1, start = 0;
};

class StridePhases {
 public:
  explicit StridePhases(const SpatialAxis& axis)
      : axis_(axis), common_(std::gcd(axis.stride, axis.dilation)) {}

  Index tap_period() const { return axis_.stride / common_; }
  Index source_step() const { return axis_.dilation / common_; }
  Index outputs(Index remainder) const { return ceil_div(axis_.input - remainder, axis_.stride); }

  // The phases that have taps, in no order of their remainders. The others' outputs are zero.
  Index count_with_taps() const { return smaller(axis_.kernel, tap_period()); }
  StridePhase with_taps(Index index) const {
    const Index last_tap = axis_.kernel - 1 - index;
    const Index position = last_tap * axis_.dilation - axis_.padding;
    const Index strides = floor_div(position, axis_.stride);
    return {position - strides * axis_.stride, last_tap / tap_period() + 1, last_tap, -strides};
  }

  StridePhase of_remainder(Index remainder) const {
    for (Index index = 0; index < count_with_taps(); ++index) {
      if (const StridePhase phase = with_taps(index); phase.remainder == remainder) return phase;
    }
    return {remainder};
  }

 private:
  SpatialAxis axis_;
  Index common_;
};

}  // namespace xdnn
