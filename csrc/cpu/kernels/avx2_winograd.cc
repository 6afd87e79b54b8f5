// Winograd's transforms for AVX2.
#include "cpu/kernels/winograd.h"

xdnn::cpu::Transforms xdnn::cpu::avx2_transforms(Index size, Index rank, DType type) {
  return find_transforms(size, rank, type);
}
