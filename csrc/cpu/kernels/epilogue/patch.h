// A piece of finished sums that fits the first-level cache, and an operand's values over it.
#pragma once

#include "cpu/kernels/pack.h"

namespace xdnn::cpu {
namespace {

constexpr Index kPatchRows = 32, kPatchColumns = 128;

template <class Real>
struct Patch {
  static constexpr DType kType = sizeof(Real) == 4 ? DType::kF32 : DType::kF64;
  Real* rows[kPatchRows];
  const Index* result_rows;
  Index row_count, column, columns, padded_columns;
  Index first_row, first_column;  // Where the patch starts within its `Sums`.
};

// An operand's values over a patch. Whole vectors can be read from `rows[m] + n * step`.
template <class Real>
struct PatchOperand {
  const Real* rows[kPatchRows];
  Index step;
  bool same_in_all_rows;  // Then only the first pointer is set.
  alignas(kVectorBytes) Real storage[kPatchRows * kPatchColumns];

  XDNN_INLINE const Real* row(Index m) const { return rows[same_in_all_rows ? 0 : m]; }
  XDNN_INLINE Vector<Real> at(Index m, Index n) const {
    return load<Vector<Real>>(row(m) + n * step);
  }

  void fetch(const StepOperand& operand, const Patch<Real>& patch) {
    step = operand.column_stride;
    const bool in_place =
        step && operand.type == patch.kType && patch.columns == patch.padded_columns;
    const Index size = size_of(operand.type);
    const Byte* previous = nullptr;
    same_in_all_rows = operand.axis_count == 0;
    for (Index m = 0; m < (same_in_all_rows ? 1 : patch.row_count); ++m) {
      const Index offset = operand.row_offset(patch.result_rows[m]) + patch.column * step;
      const Byte* source = operand.data + offset * size;
      Real* stored = storage + m * patch.padded_columns;
      if (in_place) {
        rows[m] = reinterpret_cast<const Real*>(source);
      } else if (source == previous) {
        rows[m] = rows[m - 1];
      } else if (!step && operand.type == patch.kType) {
        store(stored, splat(load<Real>(source)));
        rows[m] = stored;
      } else {
        const Matrix values = {source, operand.type, 0, 1};
        if (step) store(stored + patch.padded_columns - kLanes<Real>, Vector<Real>{});
        convert({reinterpret_cast<Byte*>(stored), 0}, patch.kType, values, 1,
                step ? patch.columns : 1);
        if (!step) store(stored, splat(*stored));
        rows[m] = stored;
      }
      previous = source;
    }
  }

  // Computes (values - zero point) * scale from the three `parts`. `scratch` is overwritten.
  void dequantize(const StepOperand* parts, const Patch<Real>& patch, PatchOperand& scratch) {
    const auto combine = [&](const StepOperand& part, auto formula) {
      scratch.fetch(part, patch);
      for (Index m = 0; m < patch.row_count; ++m) {
        Real* stored = storage + m * patch.padded_columns;
        for (Index n = 0; n < patch.columns; n += kLanes<Real>) {
          store(stored + n, formula(stored + n, scratch.at(m, n)));
        }
        rows[m] = stored;
      }
    };
    using V = Vector<Real>;
    combine(parts[0], [](const Real*, V values) { return values; });
    combine(parts[2], [](const Real* stored, V zero) { return load<V>(stored) - zero; });
    combine(parts[1], [](const Real* stored, V scale) { return load<V>(stored) * scale; });
    step = 1;
    same_in_all_rows = false;
  }
};

}  // namespace
}  // namespace xdnn::cpu
