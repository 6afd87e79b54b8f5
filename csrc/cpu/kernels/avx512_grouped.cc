// The microkernels for narrow groups, for AVX-512.
#include "cpu/kernels/grouped.h"

const xdnn::cpu::KernelSet xdnn::cpu::kAvx512GroupedKernels = kGroupedSet;
