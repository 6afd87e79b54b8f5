// The contract of the packing routines, and the table of all kernels that are not microkernels.
#pragma once

#include "cpu/kernels/contracts/attention.h"
#include "cpu/kernels/contracts/column_sums.h"
#include "cpu/kernels/contracts/epilogue.h"
#include "cpu/kernels/contracts/matvec.h"
#include "cpu/kernels/contracts/max_pool.h"
#include "cpu/kernels/contracts/norm.h"

namespace xdnn::cpu {

// Each of these has a header in this folder.
struct ChannelKernels;
struct DepthwiseKernels;
struct SoftmaxKernels;

// A weight gradient gathers the columns of B in granules of this size.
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
  // Converts contiguous rows to `type`, less their zero points. Between int8 and uint8 it only
  // moves the values by 128, and ignores `zero`.
  void (*convert)(Rows to, DType type, const Matrix& from, Index rows, Index columns);
  // Transposes a matrix of words of any size. 4 bytes is the fast one.
  void (*transpose)(Rows to, const Byte* from, Index stride, Index rows, Index columns,
                    Index word_bytes);
  // Interleaves 4 rows of bytes, or 2 rows of 16-bit values, into each row of 4-byte words. Rows
  // past the end count as zero.
  void (*interleave)(Rows to, const Byte* from, Index stride, Index rows, Index columns,
                     Index value_bytes);
  void (*gather_panel)(const PanelGather&);
  void (*matvec)(const Matvec&);
  void (*finish)(const Epilogue&, const Sums&);
  AddRows* add_rows;
  PoolMaximum* pool_maximum;
  const AttentionKernels* attention;
  const DepthwiseKernels* depthwise;
  const NormKernels* norm;
  const ChannelKernels* channels;
  const SoftmaxKernels* softmax;
};

}  // namespace xdnn::cpu
