// The targets of a batch norm whose result the next layer computes as it loads.
//
// Statistics:  x, scale, bias -> mean, variance, mean_rest.
// The layer:  x, scale, bias, mean, variance, mean_rest, w or dy -> y or dw.
// All have the attributes of the batch norm, and the layer also those of its convolution.
#pragma once

#include "common/problems/normalized_input.h"
#include "ffi/call.h"

namespace xdnn {

NormalizedConvolution decode_normalized(Pass pass, Call& call);

struct BatchNormStatistics {
  static constexpr char kName[] = "batch_norm_statistics";
  static NormStatistics decode(Call& call);
};

struct NormalizedForward {
  static constexpr char kName[] = "normalized_convolution";
  static NormalizedConvolution decode(Call& call) {
    return decode_normalized(Pass::kForward, call);
  }
};

struct NormalizedBackwardWeights {
  static constexpr char kName[] = "normalized_convolution_backward_weights";
  static NormalizedConvolution decode(Call& call) {
    return decode_normalized(Pass::kWeights, call);
  }
};

}  // namespace xdnn
