// Microkernels for AVX-512 BF16.
#include "cpu/kernels/tiles.h"

namespace xdnn::cpu {
namespace {

struct Bf16Arithmetic : Bf16Types {
  static XDNN_INLINE Floats add_product(Floats sum, Words a, Words b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

constexpr Microkernel kMicrokernels[] = {
    wide_kernel<Bf16Arithmetic>("bf16"),
    narrow_kernel<Bf16Arithmetic>("bf16 narrow"),
};

}  // namespace

const KernelSet kBf16Kernels = {kMicrokernels, sizeof kMicrokernels / sizeof(Microkernel)};

}  // namespace xdnn::cpu
