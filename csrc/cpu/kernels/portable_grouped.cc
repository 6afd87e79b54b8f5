// The microkernels for narrow groups, for any processor.
#include "cpu/kernels/grouped.h"

const xdnn::cpu::KernelSet xdnn::cpu::kPortableGroupedKernels = kGroupedSet;
