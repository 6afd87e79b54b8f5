// Microkernels for AMX, in bf16 and int8.
#include "cpu/kernels/gemm/matrix_tiles.h"

namespace xdnn::cpu {
namespace {

// In assembly, because GCC's intrinsics take no template argument as a register's number and do not
// tell the compiler that they touch memory.
struct TileUnit {
  // Every register is 16 rows of 64 bytes.
  static void acquire() {
    struct {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } const configuration;
    asm volatile("ldtilecfg %0" ::"m"(configuration));
  }

  static void release() { asm volatile("tilerelease"); }

  template <int Register>
  static XDNN_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(Register));
  }

  template <int Register>
  static XDNN_INLINE void load(const Byte* from, Index stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register)
                 : "memory");
  }

  // A load with the hint that the data need not stay in the first-level cache.
  template <int Register>
  static XDNN_INLINE void stream(const Byte* from, Index stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register)
                 : "memory");
  }

  template <int Register>
  static XDNN_INLINE void store(Byte* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Register) : "memory");
  }

  template <DType Type, int C, int A, int B>
  static XDNN_INLINE void multiply() {
    if constexpr (Type == DType::kBF16) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
    } else if constexpr (Type == DType::kI8) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
    } else {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
    }
  }
};

constexpr Microkernel kMicrokernels[] = {
    matrix_kernel<TileUnit, Bf16Types>("bf16 AMX"),
    matrix_kernel<TileUnit, IntegerTypes<DType::kU8, DType::kI8>>("int8 AMX"),
    matrix_kernel<TileUnit, IntegerTypes<DType::kI8, DType::kI8>>("signed int8 AMX"),
};

}  // namespace

namespace XDNN_ISA {

extern const KernelSet kKernels = {kMicrokernels, sizeof kMicrokernels / sizeof(Microkernel)};

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
