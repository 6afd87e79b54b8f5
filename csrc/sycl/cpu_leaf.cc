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
  using Vector = float __attribute__((ext_vector_type(kWidth)));

 public:
  using Sum = float;
  static constexpr int kThreads = 1, kRows = 128, kColumns = 256, kDepth = 64;
  // The last block ends in rows that stay 0.
  static constexpr int kStoredRows = round_up(kRows, kBlockRows);

  struct Memory {
    struct {
      float values[kStoredRows][kDepth];
      XDNN_DEVICE void put(int row, int k, float value) { values[row][k] = value; }
    } lhs;
    struct alignas(Vector) {
      float values[kColumns / kWidth][kDepth + 1][kWidth];  // One more, to spread over the cache.
      XDNN_DEVICE void put(unsigned column, int k, float value) {
        values[column / kWidth][k][column % kWidth] = value;
      }
    } rhs;
    Vector sums[kColumns / kWidth][kStoredRows];
  };

  static bool takes(DType lhs, DType rhs) { return !are_integers(lhs, rhs); }

  XDNN_DEVICE CpuLeaf(Item, Memory& memory, const Line* lines, const Operands&)
      : memory_(memory),
        rows_(real_lines(lines, kRows)),
        columns_(real_lines(lines + kRows, kColumns)) {
    __builtin_memset(memory.sums, 0, sizeof(Vector) * kStoredRows * ceil_div(columns_, kWidth));
    __builtin_memset(memory.lhs.values + kRows, 0, sizeof(float) * (kStoredRows - kRows) * kDepth);
  }

  XDNN_DEVICE void multiply() {
    for (int strip = 0; strip * kWidth < columns_; ++strip) {
      for (int row = 0; row < rows_; row += kBlockRows) multiply_block(row, strip);
    }
  }

  template <class Store>
  XDNN_DEVICE void drain(Store store) {
    for (int row = 0; row < rows_; ++row) {
#pragma unroll 1
      for (int column = 0; column < columns_; column += 4) {
        const auto* quads = reinterpret_cast<const Float4*>(&memory_.sums[column / kWidth][row]);
        store(row, column, quads[column % kWidth / 4]);
      }
    }
  }

 private:
  static XDNN_DEVICE int real_lines(const Line* lines, int count) {
    while (lines[count - 1].position[0] == kOutside) --count;
    return count;
  }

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
  int rows_, columns_;
};

}  // namespace

static_assert(sizeof(TileLoop<CpuLeaf>::Memory) < kCpuLocalBytes);

TileKernels cpu_tiles() {
  static constexpr TileKernel kKernels[] = {tile_kernel<CpuLeaf>("CPU", 4, 32)};
  return kKernels;
}

}  // namespace xdnn::gpu
