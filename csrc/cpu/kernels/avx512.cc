// The vector kernels for AVX-512 F, BW, DQ and VL.
#include "cpu/kernels/vector_set.h"

const xdnn::cpu::KernelSet xdnn::cpu::kAvx512Kernels = kVectorSet;
