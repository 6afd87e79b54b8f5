// From XLA's call frame to a Call, and from an exception to XLA's error.
#pragma once

#include "ffi/call.h"
#include "xla/ffi/api/ffi.h"

namespace xdnn {

namespace ffi = xla::ffi;

// A call's attributes as XLA's C API has them. Unlike ffi::Dictionary, it can be read in one pass,
// without a search for each name.
struct AllAttributes {
  const XLA_FFI_Attrs* table;
};

Call read_frame(ffi::RemainingArgs operands, ffi::RemainingRets results, AllAttributes attributes);

// The exception being handled, as an error. One that reached XLA would end the process.
ffi::Error current_error();

}  // namespace xdnn

template <>
struct xla::ffi::AttrDecoding<xdnn::AllAttributes> {
  using Type = xdnn::AllAttributes;

  static std::optional<Type> Decode(XLA_FFI_AttrType, void* table, DiagnosticEngine&) {
    return Type{static_cast<const XLA_FFI_Attrs*>(table)};
  }
};
