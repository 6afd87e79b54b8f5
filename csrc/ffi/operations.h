// The operations that can cross the FFI. Each has its target's name, without the platform's prefix,
// and reads a checked problem from a call. A platform in ffi/platforms lists those that it runs.
#pragma once

#include "ffi/call.h"

namespace xdnn {

struct ConvolutionForward {
  static constexpr char kName[] = "convolution";
  static Convolution read(const Frame& frame) { return read_convolution(Pass::kForward, frame); }
};

struct ConvolutionBackwardData {
  static constexpr char kName[] = "convolution_backward_data";
  static Convolution read(const Frame& frame) { return read_convolution(Pass::kData, frame); }
};

struct ConvolutionBackwardWeights {
  static constexpr char kName[] = "convolution_backward_weights";
  static Convolution read(const Frame& frame) { return read_convolution(Pass::kWeights, frame); }
};

struct MatrixProduct {
  static constexpr char kName[] = "matmul";
  static Matmul read(const Frame& frame) { return read_matmul(frame); }
};

}  // namespace xdnn
