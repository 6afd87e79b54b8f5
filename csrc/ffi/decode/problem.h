// What the decoders of all operations share.
//
// Each operation has a header in this folder, with a struct that gives its target's name, less the
// platform's prefix, and its `decode`. A platform in ffi/platforms lists those that it runs.
#pragma once

#include "common/problems/problem.h"
#include "ffi/call.h"

namespace xdnn {

// Decodes the result, the steps and the accumulator. A call is laid out as
//   operands:  the operation's `operands`, then those of each step in turn;
//   results:  the operation's `results`, the first of which gets the steps, then the accumulator
//       if there is one;
//   "steps":  their names with commas between them, where ":quantized" may follow a name;
//   "index_strides":  for each dropout step, one number for each axis of the first result.
// Afterwards the caller may take its own operands, and its results after the first, from `call`.
void decode_problem(Problem& problem, Call& call, std::size_t operands, std::size_t results = 1);

// Whether `array` has the rank of `to`, and size 1 or the size of `to` on each of its first `axes`.
bool broadcasts(const Array& array, const Array& to, int axes);

}  // namespace xdnn
