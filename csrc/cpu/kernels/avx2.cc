// The vector kernels for AVX2, FMA and F16C.
#include "cpu/kernels/vector_set.h"

const xdnn::cpu::KernelSet xdnn::cpu::kAvx2Kernels = kVectorSet;
