// The contract between the loops, which are compiled once, and the kernels, which are compiled for
// each instruction set. Only plain structs cross it. Strides and offsets are in bytes unless said.
#pragma once

#include "common/post_ops.h"
#include "common/types.h"

namespace xdnn::cpu {

// No kernel has longer vectors, or more rows in a tile.
inline constexpr Index kMaxVectorBytes = 64;
inline constexpr int kMaxTileRows = 32;

// One term of a tile's sum: `depth` values from each row of A, times as many rows of B.
struct Block {
  Index a, b, depth;
};

// C[m, n] (+)= sum over blocks, over k < depth, of A[m][block.a + k] * B[block.b + k, n].
//
// A and C have a pointer for each run of `row_run` rows; the rows of a run are `*_run_stride`
// apart. A kernel reads and writes whole runs, and C in whole multiples of `column_step` columns.
// B is cut into panels of the kernel's `columns`, each laid out [k / depth_pack][n][depth_pack].
// Depths are multiples of `depth_step`, and nothing beyond them is read. The old C is added last.
//
// A depthwise kernel computes C[m, n] (+)= sum over blocks of A[m][block.a + n] * B[block.b + n].
//
// The grouped kernels serve groups of `depth_step` channels and features, a power of two that fits
// a vector. With r below that, and sums over the blocks, which have that depth or 1:
//   kGrouped:         C[m, n ^ r] (+)= A[m][block.a + n] * B[block.b + r, n], summed over r too
//   kGroupedGradient: C[m][r, n] (+)= A[m][block.a + n] * B[block.b + (n ^ r)]
// There, C[m] is laid out like the other's B: in panels of one vector.
struct Tile {
  const Byte* const* a;
  Index a_run_stride;
  const Byte* b;
  Index b_stride;  // From one group of `depth_pack` rows to the next.
  Index panel_stride;
  const Block* blocks;
  Index block_count;
  Byte* const* c;
  Index c_run_stride;
  Index runs, columns;
  bool accumulate;
  // Cache lines to request, spread over the tile's work.
  const Byte* const* upcoming = nullptr;
  Index upcoming_count = 0;
};

enum class Form {
  kOuter,      // Vectors run along the columns.
  kDot,        // Vectors run along the depth: for a handful of columns.
  kDepthwise,  // Each column has its own A.
  kGrouped,    // Each column reads the A of its neighbours in a vector.
  kGroupedGradient,
};

struct Microkernel {
  const char* name;
  Form form;
  DType a_type, b_type, sum_type;
  Index rows, columns;  // The register tile. A Tile may have any number of columns.
  Index column_step;
  void (*run)(const Tile&);
  Index depth_pack = 1, depth_step = 1, row_run = 1;
  // If set, a thread calls these around its tiles.
  void (*acquire)() = nullptr;
  void (*release)() = nullptr;
};

// A strided view whose real values are `data - zero`. Its strides are in elements.
struct Matrix {
  const Byte* data;
  DType type;
  Index row_stride, column_stride;
  const std::int32_t* zero = nullptr;
  Index zero_row_stride = 0, zero_column_stride = 0;

  XDNN_INLINE Matrix at(Index row, Index column) const {
    Matrix moved = *this;
    moved.data += (row * row_stride + column * column_stride) * size_of(type);
    if (zero) moved.zero += row * zero_row_stride + column * zero_column_stride;
    return moved;
  }

  XDNN_INLINE Matrix transposed() const {
    return {data, type, column_stride, row_stride, zero, zero_column_stride, zero_row_stride};
  }
};

// Rows of contiguous values.
struct Rows {
  Byte* data;
  Index stride;

  XDNN_INLINE Byte* operator[](Index row) const { return data + row * stride; }
};

// One of the result's row axes, as an epilogue operand sees it: a row's coordinate is
// `row / divisor % size`. A `size` of 0 leaves out the remainder.
struct RowAxis {
  Index divisor, size, stride;
};

// An epilogue operand over the result seen as a matrix. Its strides are in elements.
struct StepOperand {
  const Byte* data;
  DType type;
  const RowAxis* axes;
  Index axis_count;
  Index column_stride;

  XDNN_INLINE Index row_offset(Index row) const {
    Index offset = 0;
    for (const RowAxis* axis = axes; axis != axes + axis_count; ++axis) {
      const Index quotient = axis->divisor == 1 ? row : row / axis->divisor;
      offset += (axis->size ? quotient % axis->size : quotient) * axis->stride;
    }
    return offset;
  }
};

struct StepView {
  Op op;
  bool quantized;
  // Dropout has one more than its own: the element's index, without data.
  const StepOperand* operands;
};

struct Epilogue {
  const StepView* steps;
  Index step_count;
  Rows result, accumulator;
  DType result_type, accumulator_type;
};

// Finished sums. The epilogue overwrites them, up to the next multiple of kMaxVectorBytes.
struct Sums {
  Byte* const* rows;
  const Index* result_rows;
  Index row_count;
  DType type;
  Index column, columns;
  // If set, `row_zeros[m] * column_sums[n]` is subtracted from the integer sums.
  const std::int32_t* row_zeros = nullptr;
  const std::int32_t* column_sums = nullptr;
};

inline constexpr Index kMatvecRows = 4, kByteMatvecRows = 8, kMatvecDepth = 4096;

// So many contiguous rows of a float w are added up before they join the sums.
inline constexpr int kMatvecSegment = 8;

// sums[m, n] += x[m, k] * w[k, n], with w converted as it is read in place. One of w's strides is
// 1. x and sums are f32, or int16 and int32 if `integers`; their rows are padded to
// kMaxVectorBytes, x's with zeros.
struct Matvec {
  Rows x, sums;
  Matrix w;
  Index rows, depth, columns;
  bool integers;
};

// A quicker way for integers, which declines unless x fits int8. The rows of the sums are padded to
// kMaxVectorBytes columns.
using ByteMatvec = bool(const Matvec&);

// B's columns are gathered in pieces of this size.
inline constexpr Index kGranuleBytes = 32;

// Builds one panel whose row k is the granules at `source + pixels[k] + granules[...]`. Rows from
// `depth` to `padded_depth` are zero. Pairs of rows are interleaved if `pairs`.
struct PanelGather {
  Rows panel;
  const Byte* source;
  const Index* pixels;
  const Index* granules;
  Index depth, padded_depth, granule_count;
  bool pairs;
};

// What an instruction set has besides its microkernels.
struct Routines {
  Index vector_bytes;
  // From contiguous rows. Between int8 and uint8 the values move by 128, and `zero` is ignored.
  void (*convert)(Rows to, DType type, const Matrix& from, Index rows, Index columns);
  // Words of any size; 4 bytes is the fast one.
  void (*transpose)(Rows to, const Byte* from, Index stride, Index rows, Index columns,
                    Index word_bytes);
  // Rows of 1- or 2-byte values into rows of 4-byte words; missing rows count as zero.
  void (*interleave)(Rows to, const Byte* from, Index stride, Index rows, Index columns,
                     Index value_bytes);
  void (*gather_panel)(const PanelGather&);
  void (*matvec)(const Matvec&);
  void (*finish)(const Epilogue&, const Sums&);
};

// What one translation unit adds to the instruction sets below it.
struct KernelSet {
  const Microkernel* microkernels;
  Index microkernel_count;
  const Routines* routines = nullptr;
  ByteMatvec* byte_matvec = nullptr;
};

extern const KernelSet kPortableKernels, kAvx2Kernels, kAvx512Kernels, kVnniKernels, kBf16Kernels,
    kAmxKernels;
extern const KernelSet kPortableGroupedKernels, kAvx2GroupedKernels, kAvx512GroupedKernels;
// Scalar stand-ins for VNNI, BF16 and AMX, which only development builds have.
extern const KernelSet kEmulatedVnniKernels, kEmulatedBf16Kernels, kEmulatedAmxKernels;

}  // namespace xdnn::cpu
