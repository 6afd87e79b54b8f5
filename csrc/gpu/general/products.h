// Every contraction as batches of matrix products whose indices run over several axes.
//
// In a convolution, M runs over pixels and K over taps and channels. In a weight gradient it is the
// other way round. Groups are a batch axis.
#pragma once

#include <vector>

#include "common/problems/convolution.h"
#include "common/problems/matmul.h"

namespace xdnn::gpu {

// Offsets in elements into each array, and a position on each of the left factor's padded axes.
struct Place {
  Index lhs, rhs, lhs_zero, rhs_zero, result;
  Index position[kSpatialAxes];

  XDNN_INLINE void advance(const Place& step, Index count = 1) {
    lhs += step.lhs * count, rhs += step.rhs * count, result += step.result * count;
    lhs_zero += step.lhs_zero * count, rhs_zero += step.rhs_zero * count;
    // With a loop here, Intel's GPU compiler keeps every place in memory.
    position[0] += step.position[0] * count;
    position[1] += step.position[1] * count;
    position[2] += step.position[2] * count;
  }

  bool operator==(const Place&) const = default;
};

XDNN_INLINE bool is_within(Index position, Index limit) {
  return std::uint64_t(position) < std::uint64_t(limit);
}

struct Axis {
  Index size = 1;
  Place step = {};

  // The padded axis that this one moves along, or -1.
  int padded_axis() const;
};

// The fastest first. None has size 1.
using Axes = std::vector<Axis>;

Index count(const Axes& axes);
// Adds a slower axis, as part of the last one if it continues that.
void append(Axes& axes, const Axis& outer);

// result[batch, row, column] = sum over depth of lhs[batch, row, depth] * rhs[batch, depth, column]
struct Product {
  Axes batch, rows, columns, depth;
  Place origin = {};
  // The left factor counts as 0, whatever its zero point, where a position is not in [0, limit).
  Index limits[kSpatialAxes] = {1, 1, 1};
};

struct Products {
  // The factors change sides where that gives the result's last axis to the columns.
  const Factor *lhs, *rhs;
  // Together they give each element of the result once. A data gradient has one for each kind of
  // remainder modulo the stride, with only the taps that meet it, so holes cost nothing.
  std::vector<Product> list;
};

// For a result that is not empty.
Products as_products(const Convolution& problem);
Products as_products(const Matmul& problem);

}  // namespace xdnn::gpu
