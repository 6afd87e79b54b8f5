// The microkernel for matrix units, which are Intel's XMX and NVIDIA's tensor cores: bf16, f16 and
// 8-bit integers.
//
// A `Unit` is one sub-group's. It multiplies `kRows` by `kColumns` lines of 32 bytes, and has:
//   Element, kLanes                       its type, and the work-items that share it
//   kSubGroup, group(item)                what the kernel asks for, and a work-item's sub-group
//   LhsPanel, RhsPanel                    of <lines, depth>: the layouts that it reads (loader.h)
//   A, B, C                               the operands, spread over the sub-group
//   load_a(group, a, panel, line, k, along_depth), and load_b
//   clear(group, c), multiply_add(group, c, a, b), store(group, c, target, stride)
#pragma once

#include "gpu/general/byte_offsets.h"
#include "gpu/general/tile_loop.h"

namespace xdnn::gpu {

template <class Element>
using SumOf = std::conditional_t<std::is_integral_v<Element>, std::int32_t, float>;

struct MatrixShape {
  int rows, columns;
  int block_rows, block_columns;  // A sub-group's share.
  int slices;                     // A step's depth, in the unit's 32 bytes.
  int stages = 2;
  int rounds = 1;    // In how many the sums pass through local memory.
  int resident = 1;  // Work-groups on each of CUDA's multiprocessors.
  int plain_loops = 0;
  int batch = 4;  // The rows that a work-item stores at a time.
};

template <class Unit, MatrixShape kShape>
class MatrixMicrokernel {
  using Element = typename Unit::Element;
  using Sum = SumOf<Element>;
  static constexpr bool kInteger = std::is_integral_v<Element>;
  static constexpr int kUnitDepth = 32 / sizeof(Element);
  // The operands of one sub-group, and the sub-groups of a tile.
  static constexpr int kAs = kShape.block_rows / Unit::kRows;
  static constexpr int kBs = kShape.block_columns / Unit::kColumns;
  static constexpr int kDown = kShape.rows / kShape.block_rows;
  static constexpr int kAcross = kShape.columns / kShape.block_columns;
  static constexpr int kRounds = kShape.rounds, kSlices = kShape.slices;
  static constexpr int kPitch = kShape.columns + 8;  // Spreads a column over the memory's banks.

 public:
  static constexpr int kRows = kShape.rows, kColumns = kShape.columns,
                       kDepth = kSlices * kUnitDepth;
  static constexpr int kThreads = kDown * kAcross * Unit::kLanes, kSubGroup = Unit::kSubGroup;
  static constexpr int kStages = kShape.stages, kResident = kShape.resident;
  static constexpr int kPlainLoops = kShape.plain_loops;
  static constexpr bool kMultipliesLate = !kInteger;  // Bytes need the registers to transpose.
  using Word = std::uint32_t;

  struct Stage {
    typename Unit::template LhsPanel<kRows, kDepth> lhs;
    typename Unit::template RhsPanel<kColumns, kDepth> rhs;
  };

  struct Memory {
    union {
      Stage stages[kStages];
      Pack<Sum, 4> sums[kRows / kRounds][kPitch / 4];
    };
    ByteOffsets<kInteger ? kRows : 4, kInteger ? kColumns : 4, kThreads> offsets;
  };

  // The loaders keep a byte less its zero point exact, so weight-only products fit too.
  static bool takes(DType lhs, DType rhs) {
    constexpr DType kType = std::is_same_v<Element, BFloat16> ? DType::kBF16 : DType::kF16;
    const auto fits = [](DType type) { return is_byte(type) || type == kType; };
    return are_integers(lhs, rhs) == kInteger && fits(lhs) && fits(rhs);
  }

  XDNN_DEVICE MatrixMicrokernel(Item item, Memory& memory, const TileOutput&)
      : item_(item),
        memory_(memory),
        row_(Unit::group(item).get_group_linear_id() / kAcross * Unit::kRows),
        column_(Unit::group(item).get_group_linear_id() % kAcross * kShape.block_columns) {
#pragma unroll
    for (int i = 0; i < kAs * kBs; ++i) Unit::clear(Unit::group(item), sums_[i]);
    if constexpr (kInteger) memory.offsets.clear(item);
  }

  template <class Lhs, class Rhs, class Fetch>
  XDNN_DEVICE void multiply(Stage& stage, Directions along_depth, const Lhs& lhs, const Rhs& rhs,
                            Fetch fetch) {
    if constexpr (!Lhs::kInBackground) fetch();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      Slice slice;
      load(slice, stage, i * kUnitDepth, along_depth);
      add(slice);
      // The unit starts first, so that it works while the addresses are computed.
      if (Lhs::kInBackground && i == 0) fetch();
    }
    if constexpr (kInteger) memory_.offsets.add(item_, stage, along_depth, lhs, rhs);
    depth_ += kDepth;
  }

  // The operands for one unit's depth.
  struct Slice {
    typename Unit::A a[kAs];
    typename Unit::B b[kBs];
  };

  // The same, except that a step's last slice stays in `late` until the
  // next step. Its products keep the unit busy while that step's first slice is loaded.
  template <class Fetch>
  XDNN_DEVICE void multiply_late(Stage& stage, Directions along_depth, Slice& late, Fetch fetch) {
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const Slice earlier = late;
      load(late, stage, i * kUnitDepth, along_depth);
      add(earlier);
      if (i == 0) fetch();
    }
  }

  XDNN_DEVICE void add(const Slice& slice) {
#pragma unroll
    for (int i = 0; i < kAs * kBs; ++i)
      Unit::multiply_add(Unit::group(item_), sums_[i], slice.a[i / kBs], slice.b[i % kBs]);
  }

  template <class Lhs, class Rhs>
  XDNN_DEVICE void drain(const Lhs& lhs, const Rhs& rhs, const TileOutput& output) {
    if constexpr (kInteger) memory_.offsets.finish(item_, lhs, rhs, depth_);
    const auto stage = [&](int round) {
#pragma unroll
      for (int i = 0; i < kAs * kBs; ++i) {
        if (i / (kAs * kBs / kRounds) != round) continue;
        const int m = row(i / kBs % (kAs / kRounds)), n = column(i % kBs);
        Unit::store(Unit::group(item_), sums_[i], &memory_.sums[m][n / 4][0], kPitch);
      }
    };
    const auto staged = [&](int round, int m, int n) {
      Pack<Sum, 4> sums = memory_.sums[m][n / 4];
      if constexpr (kInteger) {
        if (lhs.has_offsets || rhs.has_offsets)
          memory_.offsets.remove(sums, round * (kRows / kRounds) + m, n);
      }
      return sums;
    };
    output.store_tile<kThreads, kRows, kColumns, kRounds, kShape.batch>(item_, stage, staged);
  }

 private:
  // The sub-groups take turns down the tile, so each has a share in every round.
  XDNN_DEVICE int row(int i) const { return row_ + i * kDown * Unit::kRows; }
  XDNN_DEVICE int column(int j) const { return column_ + j * Unit::kColumns; }

  XDNN_DEVICE void load(Slice& slice, Stage& stage, int k, Directions along_depth) const {
    const auto group = Unit::group(item_);
#pragma unroll
    for (int j = 0; j < kBs; ++j)
      Unit::load_b(group, slice.b[j], stage.rhs, column(j), k, along_depth.rhs);
#pragma unroll
    for (int i = 0; i < kAs; ++i)
      Unit::load_a(group, slice.a[i], stage.lhs, row(i), k, along_depth.lhs);
  }

  Item item_;
  Memory& memory_;
  int row_, column_, depth_ = 0;
  typename Unit::C sums_[kAs * kBs];
};

}  // namespace xdnn::gpu
