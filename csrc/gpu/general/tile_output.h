// From a tile's sums to the result.
#pragma once

#include <numeric>

#include "gpu/general/kernels.h"

namespace xdnn::gpu {

// How four neighbouring columns of a tile lie in the result.
enum class QuadLayout { kScattered, kTogether, kAligned };

struct TileOutput {
  const Operands& operands;
  QuadLayout layout;
  Index part;
  const Index *rows, *columns;  // What each adds to an element's index.
  int row_count, column_count;  // Of those that lie within the product.

  template <class Sum>
  XDNN_DEVICE void store(int row, int column, Pack<Sum, 4> sums) const {
    operands.output.store(
        part, [&](int i) { return rows[row] + columns[column + i]; }, sums,
        int(smaller(column_count - column, 4)), layout != QuadLayout::kScattered);
  }

  // Stores a whole tile, which passes through local memory so that neighbouring work-items write
  // neighbouring quads. `stage(round)` puts the next `kRows / kRounds` rows there, and
  // `staged(round, row, column)` reads four sums of such a row.
  template <int kThreads, int kRows, int kColumns, int kRounds, int kLongestBatch = 4, class Stage,
            class Staged>
  XDNN_DEVICE void store_tile(Item item, Stage stage, Staged staged) const {
    using Sums = decltype(staged(0, 0, 0));
    constexpr unsigned kAcross = kColumns / 4, kStep = kThreads / kAcross, kEach = kRows / kRounds;
    static_assert(kThreads % kAcross == 0 && kEach % kStep == 0);
    constexpr int kBatch = std::gcd(kEach / kStep, kLongestBatch);
    const int column = 4 * (unsigned(item.thread()) % kAcross);
    const int first_row = unsigned(item.thread()) / kAcross;
    const SumTarget& output = operands.output;
    const bool raw =
        output.partial_sums || (std::is_same_v<Sums, Float4> ? output.epilogue.is_plain(DType::kF32)
                                                             : output.epilogue.wraps());
    item.barrier();
    stage(0);  // Outside the loop, so that these registers are free in it.
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      if (round > 0) {
        item.barrier();
#pragma unroll
        for (int later = 1; later < kRounds; ++later) {
          if (round == later) stage(later);
        }
      }
      item.barrier();
      if (column >= column_count) continue;
      const int start = round * kEach, end = int(smaller(row_count - start, kEach));
      const Index corner = columns[column];
      // Calls `write(sums, places)` for a batch of rows at a time, whose latencies then overlap. In
      // place of a row beyond the end, a batch has its first again, and so needs no branch.
      const auto for_batches = [&](auto write) __attribute__((always_inline)) {
#pragma unroll 1
        for (int first = first_row; first < end; first += kBatch * kStep) {
          Sums sums[kBatch];
          Index places[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const int row = first + i * int(kStep) < end ? first + i * int(kStep) : first;
            sums[i] = staged(round, row, column), places[i] = rows[start + row];
          }
          write(sums, places);
        }
      };
      if (layout == QuadLayout::kAligned && raw) {
        Byte* result = output.partial_sums ? output.partial_sums : output.epilogue.result;
        Sums* quads =
            reinterpret_cast<Sums*>(global(result) + 4 * (part * output.elements + corner));
        for_batches([&](const Sums* sums, const Index* places) {
#pragma unroll
          for (int i = 0; i < kBatch; ++i) quads[places[i] >> 2] = sums[i];
        });
      } else if (layout == QuadLayout::kAligned && operands.steps.complete) {
        QuadSteps steps(operands.steps);
        if (Index first = rows[0] + corner; steps.has_operands())
          steps.read_operands(output.columns.take(first));
        with_result_type(output.epilogue.result_type, [&](auto type) {
          auto* result = reinterpret_cast<decltype(type)*>(global(output.epilogue.result)) + corner;
          for_batches([&](const Sums* sums, const Index* places) {
            Float4 quads[kBatch];
#pragma unroll
            for (int i = 0; i < 4 * kBatch; ++i) quads[i / 4][i % 4] = float(sums[i / 4][i % 4]);
            steps.apply(quads);
#pragma unroll
            for (int i = 0; i < kBatch; ++i) steps.store(result + places[i], quads[i]);
          });
        });
      } else {
#pragma unroll 1
        for (int row = first_row; row < end; row += kStep)
          store(start + row, column, staged(round, row, column));
      }
    }
  }
};

}  // namespace xdnn::gpu
