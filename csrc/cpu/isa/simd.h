// Defines `Simd`: the vector primitives that this translation unit's compiler flags allow.
#pragma once

#if defined(__AVX512F__)
#include "cpu/isa/x86/avx512.h"
#elif defined(__AVX2__)
#include "cpu/isa/x86/avx2.h"
#elif defined(__SSE2__)
#include "cpu/isa/x86/sse2.h"
#elif defined(__aarch64__)
#include "cpu/isa/arm/neon.h"
#else
#include "cpu/isa/generic.h"

namespace xdnn::cpu {
namespace {

struct Simd : GenericSimd<16> {
  static constexpr int kRegisters = 16;
};

}  // namespace
}  // namespace xdnn::cpu
#endif
