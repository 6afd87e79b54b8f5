// The shapes and layouts of Intel's matrix units (XMX), for gpu/general/matrix_microkernel.h. A
// unit multiplies 8 rows by as many columns as its sub-group has lanes.
#pragma once

#include "gpu/general/matrix_microkernel.h"

namespace xdnn::gpu {

// It consists of rows, `kStride` elements apart. Without `kIsPacked` those are its lines. With it,
// each holds, for one line after another, 4 bytes of neighbours along K.
template <class T, int kCount, int kTerms, bool kIsPacked>
struct XmxPanel {
  using Element = T;
  static constexpr int kLines = kCount, kDepth = kTerms, kPacked = 4 / sizeof(T);
  static constexpr int kStride = kIsPacked ? kLines * kPacked : kDepth;
  alignas(16) T values[kLines * kDepth];

  static constexpr unsigned run(bool along_depth) {
    return !along_depth ? 1 : kIsPacked ? kPacked : kDepth;
  }

  XDNN_DEVICE T& at(unsigned line, unsigned k, bool = true) {
    // As an index into `values`, this crashes the compiler of Intel's OpenCL driver for CPUs.
    return reinterpret_cast<T*>(
        this)[kIsPacked ? k / kPacked * kStride + line * kPacked + k % kPacked
                        : line * kStride + k];
  }
};

template <class T, int kWidth>
struct XmxLayout {
  using Element = T;
  static constexpr int kLanes = kWidth, kRows = 8, kColumns = kLanes;
  template <int kLines, int kDepth>
  using LhsPanel = XmxPanel<T, kLines, kDepth, false>;
  template <int kLines, int kDepth>
  using RhsPanel = XmxPanel<T, kLines, kDepth, true>;
};

template <template <class, int> class Unit, int kLanes, int kSpeed = 3>
TileKernels xmx_tiles() {
  // In one round, all sums leave their registers before the epilogue, which would spill them.
  constexpr MatrixShape kShape = {
      .rows = 128, .columns = 64, .block_rows = 2 * kLanes, .block_columns = 16, .slices = 2};
  static constexpr TileKernel kKernels[] = {
      tile_kernel<MatrixMicrokernel<Unit<BFloat16, kLanes>, kShape>>("bf16 XMX", kSpeed),
      tile_kernel<MatrixMicrokernel<Unit<Float16, kLanes>, kShape>>("f16 XMX", kSpeed),
      tile_kernel<MatrixMicrokernel<Unit<std::int8_t, kLanes>, kShape>>("int8 XMX", kSpeed)};
  return kKernels;
}

}  // namespace xdnn::gpu
