// The XLA FFI handlers of the CPU backend.
#pragma once

#include <map>
#include <string>

#include "xla/ffi/api/c_api.h"

namespace xdnn {

// By target name.
std::map<std::string, XLA_FFI_Handler*> cpu_handlers();

}  // namespace xdnn
