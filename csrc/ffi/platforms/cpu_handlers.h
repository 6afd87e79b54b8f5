// The XLA FFI handlers of the CPU backend.
#pragma once

#include "ffi/handlers.h"

namespace xdnn {

Handlers cpu_handlers();
Planners cpu_planners();

}  // namespace xdnn
