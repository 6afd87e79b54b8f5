// The tensor cores' warp-wide instructions, which sm_80 and all later GPUs have.
//
// With `g = lane / 4` and `t = lane % 4`, a lane holds the sums of rows g and g + 8 in columns 2 t
// and 2 t + 1. A step of the sum is 32 bytes deep: 16 values, or 8 in TF32.
#pragma once

#include "cuda/shared/quads.h"
#include "cuda/shared/tiling.h"

namespace xdnn::cuda {

inline constexpr int kFragment = 16;  // The rows of a product, and the columns of two.
inline constexpr int kStepBytes = 32;

XDNN_DEVICE unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

// Four blocks of 8 rows of 16 bytes. Lane i gives the address of row `i % 8` of block `i / 8`.
XDNN_DEVICE uint4 load_blocks(unsigned address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address));
  return v;
}

XDNN_DEVICE uint4 load_transposed_blocks(unsigned address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address));
  return v;
}

// The first two blocks only.
XDNN_DEVICE uint4 load_two_blocks(unsigned address) {
  uint4 v = {};
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "r"(address));
  return v;
}

// A block of 8 by 8 16-bit values, of which a lane holds one word, with rows and columns swapped.
XDNN_DEVICE unsigned transposed(unsigned word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// The tensor cores would truncate f32 to TF32, which biases every sum toward zero.
template <class T>
XDNN_DEVICE uint4 rounded(uint4 v) {
  if constexpr (std::is_same_v<T, float>) {
    const auto round = [](unsigned& word) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
    };
    round(v.x), round(v.y), round(v.z), round(v.w);
  }
  return v;
}

#define XDNN_MMA(shape_and_types)                                        \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))

// 16 rows by 8 columns.
template <class T>
XDNN_DEVICE void multiply(Float4& sums, uint4 a, unsigned b0, unsigned b1) {
  if constexpr (std::is_same_v<T, float>)
    XDNN_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  else if constexpr (std::is_same_v<T, BFloat16>)
    XDNN_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  else
    XDNN_MMA("m16n8k16.row.col.f32.f16.f16.f32");
}

#undef XDNN_MMA

#define XDNN_HALF_MMA(type)                                        \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type        \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"   \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a0), "r"(a1), "r"(b))

// Half a step of 16-bit floats.
template <class T>
XDNN_DEVICE void multiply_half(Float4& sums, unsigned a0, unsigned a1, unsigned b) {
  if constexpr (std::is_same_v<T, BFloat16>)
    XDNN_HALF_MMA("bf16");
  else
    XDNN_HALF_MMA("f16");
}

#undef XDNN_HALF_MMA

// 16 rows by 16 columns.
template <class T>
XDNN_DEVICE void multiply(Float4 (&sums)[2], uint4 a, uint4 b) {
  multiply<T>(sums[0], a, b.x, b.y);
  multiply<T>(sums[1], a, b.z, b.w);
}

// Rows an odd number of vectors apart fall in different banks.
inline Index conflict_free_pitch(Index bytes) { return bytes | kVectorBytes; }

}  // namespace xdnn::cuda
