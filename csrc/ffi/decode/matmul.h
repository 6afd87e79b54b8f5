// The target of a matmul.
#pragma once

#include "common/problems/matmul.h"
#include "ffi/call.h"

namespace xdnn {

struct MatrixProduct {
  static constexpr char kName[] = "matmul";
  static Matmul decode(Call& call);
};

}  // namespace xdnn
