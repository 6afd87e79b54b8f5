// The microkernels for narrow groups, for AVX2.
#include "cpu/kernels/grouped.h"

const xdnn::cpu::KernelSet xdnn::cpu::kAvx2GroupedKernels = kGroupedSet;
