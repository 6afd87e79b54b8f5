// The activation of a batch norm or group norm, and its gradient, on a pack of values.
#pragma once

#include "common/post_ops.h"
#include "common/problems/norm_activation.h"
#include "gpu/device/numbers.h"

namespace xdnn::gpu {

template <class Functions, Op kOp, int kCount>
XDNN_DEVICE Pack<float, kCount> apply_to_all(Pack<float, kCount> v, Pack<float, kCount> a,
                                             float b) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) v[i] = apply_op<Functions>(kOp, v[i], a[i], b);
  return v;
}

template <class Functions = Math, int kCount>
XDNN_DEVICE Pack<float, kCount> activate(const NormActivation& activation, Pack<float, kCount> v) {
  Pack<float, kCount> alpha;
#pragma unroll
  for (int i = 0; i < kCount; ++i) alpha[i] = activation.alpha;
  switch (activation.kind) {
    case NormActivation::kClip:
      return apply_to_all<Functions, Op::kClip>(v, alpha, activation.beta);
#define XDNN_CASE(kind, name) \
  case NormActivation::kind:  \
    return apply_to_all<Functions, Op::kind>(v, alpha, 0);
      XDNN_NORM_ACTIVATIONS(XDNN_CASE)
#undef XDNN_CASE
    default:
      return v;
  }
}

// Takes the cotangent dy back through the activation of v.
template <class Functions = Math, int kCount>
XDNN_DEVICE Pack<float, kCount> activation_gradient(const NormActivation& activation,
                                                    Pack<float, kCount> dy, Pack<float, kCount> v) {
  switch (activation.kind) {
    case NormActivation::kClip:
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        dy[i] *= v[i] == activation.beta ? activation.slope_at_beta
                 : v[i] == activation.alpha
                     ? activation.slope_at_alpha
                     : float(v[i] > activation.alpha && v[i] < activation.beta);
      }
      return dy;
#define XDNN_CASE(kind, name) \
  case NormActivation::kind:  \
    return apply_to_all<Functions, Op::kind##Gradient>(dy, v, activation.alpha);
      XDNN_NORM_ACTIVATIONS(XDNN_CASE)
#undef XDNN_CASE
    default:
      return dy;
  }
}

}  // namespace xdnn::gpu
