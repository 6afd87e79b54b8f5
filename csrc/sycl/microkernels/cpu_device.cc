// The microkernel for large float products on a CPU device.
//
// There a work-group is one thread, and its local memory is cache. So a single work-item owns a
// large tile, and sweeps it with one block of vector registers.
#include "gpu/general/tile_loop.h"
#include "sycl/microkernels/microkernels.h"

namespace xdnn::gpu {
namespace {

XDNN_DEVICE void prefetch(const float* address) {
  constexpr auto kSpace = sycl::access::address_space::global_space;
  sycl::ext::oneapi::experimental::static_address_cast<kSpace>(address).prefetch(1);
}

class CpuMicrokernel {
  // Twelve of AVX2's sixteen registers hold sums.
  static constexpr int kBlockRows = 6, kWidth = 16;
  using Vector = float __attribute__((ext_vector_type(kWidth)));
  struct [[gnu::packed, gnu::aligned(16)]] Unaligned {
    Vector vector;
  };

 public:
  using Word = std::uint64_t;
  static constexpr int kPlainLoops = 0;
  static constexpr int kThreads = 1, kRows = 128, kColumns = 256, kDepth = 64, kStages = 1;
  // The last block ends in rows that stay 0.
  static constexpr int kStoredRows = round_up(kRows, kBlockRows);

  // What the two panels share. `Layout` has `kAlongDepth`, `kLines` and `at(line, k)`.
  template <class Layout>
  struct Panel : Layout {
    using Element = float;
    using Layout::kAlongDepth, Layout::kLines;
    static constexpr int kDepth = CpuMicrokernel::kDepth;

    static constexpr unsigned run(bool along_depth) {
      return along_depth == kAlongDepth ? kWidth : 1;
    }
    XDNN_DEVICE float& at(int line, int k, bool) { return Layout::at(line, k); }

    // Moves whole vectors of f32 that lie as the panel needs them.
    template <class Loader>
    XDNN_DEVICE bool copies(const Loader& loader, const Reach<Word>* terms) {
      if (loader.factor.type != DType::kF32 || loader.access.run < kWidth ||
          loader.access.along_depth != kAlongDepth)
        return false;
      constexpr unsigned kCount = kLines * kDepth;
      const auto line = [](unsigned i) { return kAlongDepth ? i / kDepth : i % kLines; };
      const auto k = [](unsigned i) { return kAlongDepth ? i % kDepth : i / kLines; };
      const auto source = [&](unsigned i) {
        return loader.source(loader.lines.reach[line(i)], terms[k(i)]);
      };
      const auto* values = reinterpret_cast<const float*>(loader.factor.data);
#pragma unroll 1
      for (unsigned i = 0; i < kCount; i += kWidth) {
        // Prefetch, since there is no other work-item to run while this one waits for memory.
        if (const unsigned later = i + 32 * kWidth; later < kCount)
          prefetch(values + Index(source(later).offset));
        Vector v = 0;
        if (source(i).real)
          v = reinterpret_cast<const Unaligned*>(values + source(i).offset)->vector;
        reinterpret_cast<Vector&>(Layout::at(line(i), k(i))) = v;
      }
      return true;
    }
  };

  struct alignas(Vector) LhsLayout {
    static constexpr bool kAlongDepth = true;
    static constexpr int kLines = kRows;
    float values[kStoredRows][kDepth];

    XDNN_DEVICE float& at(int row, int k) { return values[row][k]; }
  };

  struct alignas(Vector) RhsLayout {
    static constexpr bool kAlongDepth = false;
    static constexpr int kLines = kColumns;
    float values[kColumns / kWidth][kDepth + 1][kWidth];  // The extra row avoids cache conflicts.

    XDNN_DEVICE float& at(unsigned column, int k) {
      return values[column / kWidth][k][column % kWidth];
    }
  };

  struct Stage {
    Panel<LhsLayout> lhs;
    Panel<RhsLayout> rhs;
  };

  struct Memory {
    Stage stages[kStages];
    Vector sums[kColumns / kWidth][kStoredRows];
  };

  static bool takes(DType lhs, DType rhs) { return !are_integers(lhs, rhs); }

  XDNN_DEVICE CpuMicrokernel(Item, Memory& memory, const TileOutput& output)
      : memory_(memory), rows_(output.row_count), columns_(output.column_count) {
    __builtin_memset(memory.sums, 0, sizeof(Vector) * kStoredRows * ceil_div(columns_, kWidth));
    __builtin_memset(memory.stages[0].lhs.values + kRows, 0,
                     sizeof(float) * (kStoredRows - kRows) * kDepth);
  }

  template <class Lhs, class Rhs, class Fetch>
  XDNN_DEVICE void multiply(Stage&, Directions, const Lhs&, const Rhs&, Fetch fetch) {
    fetch();
    for (int strip = 0; strip * kWidth < columns_; ++strip) {
      for (int row = 0; row < rows_; row += kBlockRows) multiply_block(row, strip);
    }
  }

  template <class Lhs, class Rhs>
  XDNN_DEVICE void drain(const Lhs&, const Rhs&, const TileOutput& output) {
    for (int row = 0; row < rows_; ++row) {
#pragma unroll 1
      for (int column = 0; column < columns_; column += 4) {
        const auto* quads = reinterpret_cast<const Float4*>(&memory_.sums[column / kWidth][row]);
        output.store(row, column, quads[column % kWidth / 4]);
      }
    }
  }

 private:
  XDNN_DEVICE void multiply_block(int row, int strip) {
    const auto* a = memory_.stages[0].lhs.values + row;
    const auto* b = reinterpret_cast<const Vector*>(memory_.stages[0].rhs.values[strip]);
    Vector sums[kBlockRows];
#pragma unroll
    for (int i = 0; i < kBlockRows; ++i) sums[i] = memory_.sums[strip][row + i];
#pragma unroll 4
    for (Index k = 0; k < kDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kBlockRows; ++i) sums[i] += a[i][k] * b[k];
    }
#pragma unroll
    for (int i = 0; i < kBlockRows; ++i) memory_.sums[strip][row + i] = sums[i];
  }

  Memory& memory_;
  int rows_, columns_;
};

}  // namespace

static_assert(sizeof(TileLoop<CpuMicrokernel>::Memory) < kCpuLocalBytes);

TileKernels cpu_tiles() {
  // The speed is set too low on purpose. Small products then run the same kernels as on a GPU,
  // which tests those, and lose little time.
  static constexpr TileKernel kKernels[] = {tile_kernel<CpuMicrokernel>("CPU", 4, 32)};
  return kKernels;
}

}  // namespace xdnn::gpu
