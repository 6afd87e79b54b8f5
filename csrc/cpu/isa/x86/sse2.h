// The vector primitives of "portable" on x86-64.
#pragma once

#include "cpu/isa/generic.h"
#include "cpu/isa/x86/intrinsics.h"

namespace xdnn::cpu {
namespace {

struct Simd : GenericSimd<16> {
  static constexpr int kRegisters = 16;

  static XDNN_INLINE Words multiply_add_pairs(Words a, Words b) {
    return Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
  }
};

}  // namespace
}  // namespace xdnn::cpu
