// Winograd's transforms for any processor.
#include "cpu/kernels/winograd.h"

xdnn::cpu::Transforms xdnn::cpu::portable_transforms(Index size, Index rank, DType type) {
  return find_transforms(size, rank, type);
}
