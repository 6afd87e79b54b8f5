// The three targets of a convolution.
#pragma once

#include "common/problems/convolution.h"
#include "ffi/call.h"

namespace xdnn {

Convolution decode_convolution(Pass pass, Call& call);

struct ConvolutionForward {
  static constexpr char kName[] = "convolution";
  static Convolution decode(Call& call) { return decode_convolution(Pass::kForward, call); }
};

struct ConvolutionBackwardData {
  static constexpr char kName[] = "convolution_backward_data";
  static Convolution decode(Call& call) { return decode_convolution(Pass::kData, call); }
};

struct ConvolutionBackwardWeights {
  static constexpr char kName[] = "convolution_backward_weights";
  static Convolution decode(Call& call) { return decode_convolution(Pass::kWeights, call); }
};

}  // namespace xdnn
