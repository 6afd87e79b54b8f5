// Microkernels for AVX-512 BF16.
#include "cpu/kernels/gemm/register_tiles.h"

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

namespace XDNN_ISA {

extern const KernelSet kKernels = {kMicrokernels, sizeof kMicrokernels / sizeof(Microkernel)};

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
