// Everything that plain vectors can do, at this translation unit's width.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/matvec.h"
#include "cpu/kernels/movers.h"
#include "cpu/kernels/tiles.h"

namespace xdnn::cpu {
namespace {

constexpr Routines kRoutines = {kVectorBytes, convert, transpose, interleave,
                                gather_panel, matvec,  finish};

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
};

constexpr KernelSet kVectorSet = {kMicrokernels, sizeof kMicrokernels / sizeof(Microkernel),
                                  &kRoutines};

}  // namespace
}  // namespace xdnn::cpu
