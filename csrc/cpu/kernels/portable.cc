// The vector kernels for any processor: SSE2 on x86-64, NEON on Arm.
#include "cpu/kernels/vector_set.h"

const xdnn::cpu::KernelSet xdnn::cpu::kPortableKernels = kVectorSet;
