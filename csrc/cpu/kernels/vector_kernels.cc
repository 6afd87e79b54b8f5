// The kernels that need only plain vectors. Like the other sources under this folder, it is
// compiled once for each width of vectors, with XDNN_ISA as the instruction set's name.
#include "cpu/kernels/epilogue/epilogue.h"
#include "cpu/kernels/gemm/register_tiles.h"
#include "cpu/kernels/matvec/matvec.h"
#include "cpu/kernels/pack.h"

namespace xdnn::cpu {
namespace XDNN_ISA {

// The other sources of this width define these.
extern const AttentionKernels kAttentionKernels;
extern const DepthwiseKernels kDepthwiseKernels;
extern const KernelSet kGroupedKernels;
extern const NormKernels kNormKernels;
extern const ChannelKernels kChannelKernels;
extern const QuantizedKernels kQuantizedKernels;
extern const SoftmaxKernels kSoftmaxKernels;
AddRows add_rows;
PoolMaximum pool_maximum;
FindTransforms find_transforms;

}  // namespace XDNN_ISA

namespace {

constexpr Routines kRoutines = {kVectorBytes,
                                convert,
                                transpose,
                                interleave,
                                gather_panel,
                                matvec,
                                finish,
                                XDNN_ISA::add_rows,
                                XDNN_ISA::pool_maximum,
                                &XDNN_ISA::kAttentionKernels,
                                &XDNN_ISA::kDepthwiseKernels,
                                &XDNN_ISA::kNormKernels,
                                &XDNN_ISA::kChannelKernels,
                                &XDNN_ISA::kSoftmaxKernels};

// Without a fused multiply-add the product needs a register, so 16 of them hold one row less.
constexpr int kUnfusedRows = kRegisters == 32 ? 6 : 5;

constexpr Microkernel kMicrokernels[] = {
    wide_kernel<F32Arithmetic, kVectorBytes == 16 ? kUnfusedRows : 6>("f32"),
    narrow_kernel<F32Arithmetic>("f32 narrow"),
    dot_kernel("f32 dot"),
    depthwise_kernel<F32Arithmetic>("f32 depthwise"),
    wide_kernel<F64Arithmetic, kUnfusedRows>("f64"),
    depthwise_kernel<F64Arithmetic>("f64 depthwise"),
    wide_kernel<I16Arithmetic, kUnfusedRows>("int16"),
    narrow_kernel<I16Arithmetic>("int16 narrow"),
    wide_kernel<SmallQuadsArithmetic, 4>("int8 by int7 in quads"),
    wide_kernel<SevenBitArithmetic, kUnfusedRows>("int8 by int7"),
    narrow_kernel<SevenBitArithmetic>("int8 by int7 narrow"),
};

// The last three gain only from an instruction that multiplies bytes, which portable code lacks.
constexpr Index kMicrokernelCount =
    sizeof kMicrokernels / sizeof(Microkernel) - (kVectorBytes == 16 ? 3 : 0);

}  // namespace

namespace XDNN_ISA {

extern const KernelSet kKernels = {.microkernels = kMicrokernels,
                                   .microkernel_count = kMicrokernelCount,
                                   .quantized = &kQuantizedKernels,
                                   .routines = &kRoutines,
                                   .grouped = &kGroupedKernels,
                                   .transforms = find_transforms};

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
