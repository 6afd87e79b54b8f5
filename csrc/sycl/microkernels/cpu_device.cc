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
  using Sum = float;
  static constexpr int kThreads = 1, kRows = 128, kColumns = 256, kDepth = 64;
  // The last block ends in rows that stay 0.
  static constexpr int kStoredRows = round_up(kRows, kBlockRows);

  struct alignas(Vector) LhsPanel {
    static constexpr bool kAlongDepth = true;
    static constexpr int kLines = kRows;
    float values[kStoredRows][kDepth];

    XDNN_DEVICE float& at(int row, int k) { return values[row][k]; }
    XDNN_DEVICE void put(int row, int k, float value) { at(row, k) = value; }
  };

  struct alignas(Vector) RhsPanel {
    static constexpr bool kAlongDepth = false;
    static constexpr int kLines = kColumns;
    float values[kColumns / kWidth][kDepth + 1][kWidth];  // The extra row avoids cache conflicts.

    XDNN_DEVICE float& at(unsigned column, int k) {
      return values[column / kWidth][k][column % kWidth];
    }
    XDNN_DEVICE void put(int column, int k, float value) { at(column, k) = value; }
  };

  struct Memory {
    LhsPanel lhs;
    RhsPanel rhs;
    Vector sums[kColumns / kWidth][kStoredRows];
  };

  // Moves whole vectors of f32 that lie as the panel needs them.
  template <class Loader, class Panel>
  static XDNN_DEVICE bool copies(const Loader& loader, Panel& panel) {
    constexpr bool kAlongDepth = Panel::kAlongDepth;
    if (loader.factor.type != DType::kF32 || loader.access.run < kWidth ||
        loader.access.along_depth != kAlongDepth)
      return false;
    constexpr unsigned kCount = Panel::kLines * kDepth;
    const auto line = [](unsigned i) { return kAlongDepth ? i / kDepth : i % Panel::kLines; };
    const auto k = [](unsigned i) { return kAlongDepth ? i % kDepth : i / Panel::kLines; };
    const auto* values = reinterpret_cast<const float*>(loader.factor.data);
#pragma unroll 1
    for (unsigned i = 0; i < kCount; i += kWidth) {
      // Prefetch, since there is no other work-item to run while this one waits for memory.
      if (const unsigned later = i + 32 * kWidth; later < kCount)
        prefetch(values + loader.offset(line(later), k(later)));
      Vector v = 0;
      if (loader.is_real(line(i), k(i)))
        v = reinterpret_cast<const Unaligned*>(values + loader.offset(line(i), k(i)))->vector;
      reinterpret_cast<Vector&>(panel.at(line(i), k(i))) = v;
    }
    return true;
  }

  static bool takes(DType lhs, DType rhs) { return !are_integers(lhs, rhs); }

  XDNN_DEVICE CpuMicrokernel(Item, Memory& memory, const Line* lines, const Operands&)
      : memory_(memory),
        rows_(real_lines(lines, kRows)),
        columns_(real_lines(lines + kRows, kColumns)) {
    __builtin_memset(memory.sums, 0, sizeof(Vector) * kStoredRows * ceil_div(columns_, kWidth));
    __builtin_memset(memory.lhs.values + kRows, 0, sizeof(float) * (kStoredRows - kRows) * kDepth);
  }

  XDNN_DEVICE void multiply(Memory&) {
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

static_assert(sizeof(TileLoop<CpuMicrokernel>::Memory) < kCpuLocalBytes);

TileKernels cpu_tiles() {
  // The speed is set too low on purpose. Small products then run the same kernels as on a GPU,
  // which tests those, and lose little time.
  static constexpr TileKernel kKernels[] = {tile_kernel<CpuMicrokernel>("CPU", 4, 32)};
  return kKernels;
}

}  // namespace xdnn::gpu
