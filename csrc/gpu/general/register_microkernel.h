// The microkernel that every device runs: each work-item keeps a block of sums in registers.
#pragma once

#include "gpu/general/tile_loop.h"

namespace xdnn::gpu {

struct RegisterShape {
  int rows, columns, depth;
  int block_rows, block_columns;  // A work-item's share.
  int resident;                   // Work-groups on each of CUDA's multiprocessors.
  int plain_loops = 0;            // With any, a step's products are unrolled in full.
  int word_bits = 32;
};

// A block consists of quads of rows and of columns that are spread evenly over the tile, so that
// neighbouring work-items read neighbouring quads of a panel.
template <class Sum, RegisterShape kShape>
class RegisterMicrokernel {
  using Quad = Pack<Sum, 4>;
  static constexpr int kRowQuads = kShape.block_rows / 4, kColumnQuads = kShape.block_columns / 4;
  static constexpr int kDown = kShape.rows / kShape.block_rows;
  static constexpr int kAcross = kShape.columns / kShape.block_columns;
  static constexpr int kUnroll = kShape.plain_loops > 0 ? kShape.depth : 2;

 public:
  static constexpr int kRows = kShape.rows, kColumns = kShape.columns, kDepth = kShape.depth;
  static constexpr int kThreads = kDown * kAcross, kResident = kShape.resident, kStages = 2;
  static constexpr int kPlainLoops = kShape.plain_loops;
  static constexpr bool kManyRegisters = kRowQuads * kColumnQuads > 2;
  using Word = std::conditional_t<kShape.word_bits == 32, std::uint32_t, std::uint64_t>;

  template <int kCount>
  struct Panel {
    using Element = Sum;
    static constexpr int kLines = kCount, kDepth = kShape.depth;
    Quad quads[kDepth][kLines / 4 + 1];  // One more, to spread a line over the memory's banks.

    static constexpr unsigned run(bool along_depth) { return along_depth ? 1 : kLines; }
    XDNN_DEVICE Sum& at(int line, int k, bool) { return reinterpret_cast<Sum*>(quads[k])[line]; }
  };

  struct Stage {
    Panel<kRows> lhs;
    Panel<kColumns> rhs;
  };

  union Memory {
    Stage stages[kStages];
    Quad sums[4 * kDown][kColumns / 4 + 1];
  };

  static bool takes(DType lhs, DType rhs) {
    return are_integers(lhs, rhs) == std::is_integral_v<Sum>;
  }

  // Two neighbours share their columns, which halves the reads of NVIDIA's local memory.
  XDNN_DEVICE RegisterMicrokernel(Item item, Memory& memory, const TileOutput&)
      : item_(item),
        memory_(memory),
        down_(unsigned(item.thread()) / (2 * kAcross) * 2 + unsigned(item.thread()) % 2),
        across_(unsigned(item.thread()) / 2 % kAcross) {
    // Intel's compiler would turn an initializer into a loop, and keep the sums in memory for it.
#pragma unroll
    for (int i = 0; i < 16 * kRowQuads * kColumnQuads; ++i)
      sums_[i / (16 * kColumnQuads)][i / 4 % 4][i / 16 % kColumnQuads][i % 4] = 0;
  }

  template <class Lhs, class Rhs, class Fetch>
  XDNN_DEVICE void multiply(const Stage& stage, Directions, const Lhs&, const Rhs&, Fetch fetch) {
    fetch();
#pragma unroll kUnroll
    for (int k = 0; k < kDepth; ++k) {
      Quad b[kColumnQuads];
#pragma unroll
      for (int j = 0; j < kColumnQuads; ++j) b[j] = stage.rhs.quads[k][across_ + j * kAcross];
#pragma unroll
      for (int i = 0; i < kRowQuads; ++i) {
        const Quad a = stage.lhs.quads[k][down_ + i * kDown];
#pragma unroll
        for (int row = 0; row < 4; ++row) {
#pragma unroll
          for (int j = 0; j < 4 * kColumnQuads; ++j)
            sums_[i][row][j / 4][j % 4] += a[row] * b[j / 4][j % 4];
        }
      }
    }
  }

  template <class Lhs, class Rhs>
  XDNN_DEVICE void drain(const Lhs&, const Rhs&, const TileOutput& output) {
    const auto stage = [&](int round) {
#pragma unroll
      for (int i = 0; i < kRowQuads; ++i) {
        if (i != round) continue;
#pragma unroll
        for (int j = 0; j < 4 * kColumnQuads; ++j)
          memory_.sums[4 * down_ + j % 4][across_ + j / 4 * kAcross] = sums_[i][j % 4][j / 4];
      }
    };
    output.store_tile<kThreads, kRows, kColumns, kRowQuads>(
        item_, stage, [&](int, int row, int column) { return memory_.sums[row][column / 4]; });
  }

 private:
  Item item_;
  Memory& memory_;
  int down_, across_;
  Quad sums_[kRowQuads][4][kColumnQuads];
};

}  // namespace xdnn::gpu
