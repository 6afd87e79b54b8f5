// Converts between the usual order of the weights of narrow groups and the order of the grouped
// microkernels, which kernels/contracts/microkernel.h describes.
//
// `weights` is one tap in f32: a row for each channel of a group, and the features of all groups.
// `exchanged` has a row of one vector for each r, and such a panel for each vector of columns.
#pragma once

#include "cpu/kernels/contracts/kernel_set.h"

namespace xdnn::cpu {

// Calls `visit(weight, slot)` with each weight and its place in `exchanged`. The lanes of A are the
// channels, or the features if `transposed`.
template <class Visit>
void for_exchanged(const Microkernel& kernel, Rows weights, Rows exchanged, Index columns,
                   bool transposed, Visit visit) {
  const Index group = kernel.depth_step, lanes = kernel.column_step;
  for (Index first = 0; first < columns; first += lanes) {
    float* panel = reinterpret_cast<float*>(exchanged[first / lanes]);
    for (Index channel = 0; channel < group; ++channel) {
      float* row = reinterpret_cast<float*>(weights[channel]) + first;
      for (Index feature = 0; feature < smaller(columns - first, lanes); ++feature) {
        const Index r = (feature ^ channel) & (group - 1);
        visit(row[feature], panel[r * lanes + (transposed ? feature : feature ^ r)]);
      }
    }
  }
}

}  // namespace xdnn::cpu
