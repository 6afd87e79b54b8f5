// When Winograd's algorithm pays, and how its work is best shared out.
#pragma once

#include <optional>
#include <string>

#include "cpu/convolution/winograd/tiling.h"
#include "cpu/kernels/contracts/microkernel.h"
#include "cpu/runtime/threads.h"

namespace xdnn::cpu::winograd {

// The cheapest tiling, unless direct sums with `kernel` are cheaper or required. It depends on
// shapes and types, and never on the number of threads.
std::optional<Tiling> choose_tiling(const Convolution& problem, const Microkernel& kernel);

// The microkernel's name, followed by Winograd's tile if one is chosen.
std::string kernel_name(const Convolution& problem, const Microkernel& kernel);

// A product's rows or columns, in blocks.
struct Side {
  Index total, block;

  Index blocks() const { return ceil_div(total, block); }
};

// Shrinks the blocks of `products` equal products where that lets the threads finish sooner. A
// block of rows stays a multiple of `row_step`.
void share_out(Index products, Side& rows, Index row_step, Side& columns, const Microkernel& kernel,
               const Threads& threads);

}  // namespace xdnn::cpu::winograd
