// The contract of the packing routines, and the table of all kernels that are not microkernels.
#pragma once

#include "cpu/kernels/contracts/epilogue.h"
#include "cpu/kernels/contracts/matvec.h"
#include "cpu/kernels/contracts/norm.h"

namespace xdnn::cpu {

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
  const NormKernels* norm;
};

}  // namespace xdnn::cpu
