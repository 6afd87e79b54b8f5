// The leaf for large float products on a CPU device.
//
// There a work-group is one thread, and its local memory is cache. So a single work-item owns a
// large tile, and sweeps it with one block of vector registers.
#include "gpu/tiles.h"
#include "sycl/leaves.h"

namespace xdnn::gpu {
namespace {

class CpuLeaf {
  // Twelve of AVX2's sixteen registers hold sums.
  static constexpr int kBlockRows = 6, kWidth = 16;
  using Vector = float __attribute__((ext_vector_type(kWidth), aligned(16)));

 public:
  using Sum = float;
  static constexpr int kThreads = 1, kRows = 132, kColumns = 256, kDepth = 64;

  struct Memory {
    struct {
      float values[kRows][kDepth];
      XDNN_DEVICE void put(int row, int k, float value) { values[row][k] = value; }
    } lhs;
    struct {
      float values[kColumns / kWidth][kDepth][kWidth];
      XDNN_DEVICE void put(unsigned column, int k, float value) {
        values[column / kWidth][k][column % kWidth] = value;
      }
    } rhs;
    Vector sums[kColumns / kWidth][kRows];
  };

  static bool takes(DType lhs, DType rhs) { return !are_integers(lhs, rhs); }

  XDNN_DEVICE CpuLeaf(Item, Memory& memory, const Line*, const Operands&) : memory_(memory) {
    for (auto& strip : memory.sums) {
      for (Vector& sum : strip) sum = 0;
    }
  }

  XDNN_DEVICE void multiply() {
    for (int strip = 0; strip < kColumns / kWidth; ++strip) {
      for (int row = 0; row < kRows; row += kBlockRows) multiply_block(row, strip);
    }
  }

  template <class Store>
  XDNN_DEVICE void drain(Store store) {
    for (int row = 0; row < kRows; ++row) {
#pragma unroll 1
      for (int column = 0; column < kColumns; column += 4) {
        const auto* quads = reinterpret_cast<const Float4*>(&memory_.sums[column / kWidth][row]);
        store(row, column, quads[column % kWidth / 4]);
      }
    }
  }

 private:
  XDNN_DEVICE void multiply_block(int row, int strip) {
    const auto* a = memory_.lhs.values + row;
    const auto* b = reinterpret_cast<const Vector*>(memory_.rhs.values[strip]);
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
};

}  // namespace

TileKernels cpu_tiles() {
  static constexpr TileKernel kKernels[] = {tile_kernel<CpuLeaf>("CPU", 4, 32)};
  return kKernels;
}

}  // namespace xdnn::gpu
