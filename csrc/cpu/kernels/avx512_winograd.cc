// Winograd's transforms for AVX-512.
#include "cpu/kernels/winograd.h"

xdnn::cpu::Transforms xdnn::cpu::avx512_transforms(Index size, Index rank, DType type) {
  return find_transforms(size, rank, type);
}
