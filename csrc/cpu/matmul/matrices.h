// A contraction over labelled axes, seen as a batch of strided matrix products.
#pragma once

#include <memory>

#include "common/problems/matmul.h"
#include "cpu/kernels/contracts/views.h"
#include "cpu/runtime/index_map.h"

namespace xdnn::cpu {

class Matrices {
  const std::unique_ptr<const Matmul> swapped_;

 public:
  // The operands change sides if the result's last axis belongs to the left one. `original` must
  // outlive this.
  explicit Matrices(const Matmul& original);

  // A is M by K (`rows` by `depth`), and B is K by N (`columns`). If the summed axes do not merge
  // into one K, the largest becomes K and the others number the `slices`, whose products are added.
  Matrix a(Index batch, Index slice) const;
  Matrix b(Index batch, Index slice) const;
  // Where a product's row lies in the result, seen as a matrix with N columns.
  Index result_row(Index batch, Index row) const;

  const Matmul& problem;
  int column_axis;
  Index batches, slices, rows, depth, columns;

 private:
  enum Role { kLhs, kRhs, kLhsZero, kRhsZero, kResult, kRoles };

  struct Axis {
    Index size = 1;
    std::array<Index, kRoles> strides = {};

    // Merges the next outer axis into this one, if it continues this one in every array. Returns
    // whether it did.
    bool absorb(const Axis& outer);
  };

  using Axes = SmallVector<Axis, 2>;
  using Offsets = std::array<IndexMap, kRoles>;

  Axis strided(const MatmulAxis& axis) const;
  static void append_outer(Axes& axes, const Axis& outer);
  static Axis take_largest(Axes& axes);
  static Index flatten(const Axes& axes, Offsets& offsets);
  Matrix operand(Role role, Index batch, Index slice, const Axis& row, const Axis& column) const;

  Axis row_, depth_, column_;
  Offsets batch_offsets_, slice_offsets_;
};

}  // namespace xdnn::cpu
