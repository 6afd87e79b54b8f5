// From XLA's call frame to a Call, and from an exception to XLA's error.
#pragma once

#include "ffi/call.h"
#include "xla/ffi/api/ffi.h"

namespace xdnn {

namespace ffi = xla::ffi;

Call read_frame(ffi::RemainingArgs operands, ffi::RemainingRets results,
                ffi::Dictionary attributes);

// The exception being handled, as an error. One that reached XLA would end the process.
ffi::Error current_error();

}  // namespace xdnn
