// The table of instruction sets, and the choice of a microkernel from it.
#pragma once

#include <string_view>
#include <vector>

#include "common/problem.h"
#include "cpu/kernels/winograd_contract.h"

namespace xdnn::cpu {

struct Isa {
  std::string_view name;
  const Routines* routines;
  FindTransforms* transforms;
  std::vector<const Microkernel*> microkernels;  // The newest instructions first.
  ByteMatvec* byte_matvec = nullptr;
};

// Those that this processor runs, each a superset of the one before; stand-ins come last.
const std::vector<Isa>& supported_isas();
const Isa& current_isa();
void use_isa(std::string_view name);

// The size of one core's second-level cache.
Index cache_bytes();

// The kind of sum that a loop nest wants a microkernel for.
struct Demand {
  Index terms;    // In one sum.
  Index columns;  // That share a row of A.
  // The contiguous values in a row of A. 0 rules out the dot form.
  Index contiguous = 0;
  bool depthwise = false;
};

// For float groups that share a vector, or just fill one; otherwise null.
const Microkernel* grouped_microkernel(const Isa& isa, const Convolution& problem);

// Depends on types, sizes and zero points, and never on the number of threads.
const Microkernel& choose_microkernel(const Isa& isa, const Contraction& problem, Demand demand);

}  // namespace xdnn::cpu
