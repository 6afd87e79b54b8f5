// From XLA's call frame to a checked problem: what the handlers of every platform share.
#pragma once

#include "common/problem.h"
#include "xla/ffi/api/ffi.h"

namespace xdnn {

namespace ffi = xla::ffi;

struct Frame {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  bool has_workspace;  // As the last result.
};

Array read_workspace(const Frame& frame);

Convolution read_convolution(Pass pass, const Frame& frame);
Matmul read_matmul(const Frame& frame);

// The exception being handled, as an error. One that reached XLA would end the process.
ffi::Error current_error();

}  // namespace xdnn
