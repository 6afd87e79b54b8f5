// The XLA FFI handlers of the CPU backend.
#pragma once

#include "ffi/handlers.h"

namespace xdnn {

Handlers cpu_handlers();

}  // namespace xdnn
