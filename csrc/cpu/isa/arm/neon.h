// The vector primitives of "portable" on 64-bit Arm.
#pragma once

#include "cpu/isa/generic.h"

namespace xdnn::cpu {
namespace {

struct Simd : GenericSimd<16> {
  static constexpr int kRegisters = 32;
};

}  // namespace
}  // namespace xdnn::cpu
