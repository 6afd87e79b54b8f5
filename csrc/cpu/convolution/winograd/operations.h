// The three passes by Winograd's algorithm, for a tiling that `choose_tiling` gave.
#pragma once

#include "cpu/convolution/winograd/costs.h"
#include "cpu/isa/isa.h"

namespace xdnn::cpu::winograd {

// The forward pass and the data gradient.
void convolve(const Convolution& problem, const Tiling& tiling, const Isa& isa,
              const Microkernel& kernel, const Threads& threads);

// Returns false if a sum was not finite. The result must then be computed directly, since each of
// its values sums over all tiles.
[[nodiscard]] bool weight_gradient(const Convolution& problem, const Tiling& tiling, const Isa& isa,
                                   const Microkernel& kernel, const Threads& threads);

}  // namespace xdnn::cpu::winograd
