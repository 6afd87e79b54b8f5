// The XLA FFI handlers of the SYCL backends.
#pragma once

#include "ffi/handlers.h"
#include "sycl/library.h"

namespace xdnn {

// Loads the library and Intel's runtime, or throws with the remedy.
const sycl_backend::Library& sycl_library();

// By XLA's name for the platform.
std::map<std::string, Handlers> sycl_handlers();

Planners sycl_planners();
Planners onednn_planners();

}  // namespace xdnn
