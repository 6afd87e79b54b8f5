// The tile loop's set-up, and the microkernels that every device runs.
#include "gpu/general/tile_loop.h"

#include <algorithm>
#include <cstdlib>

namespace xdnn::gpu {
namespace {

// Each work-item keeps `kBlockRows` by 4 sums in registers.
template <class SumType, int kTileRows, int kTileColumns, int kTileDepth, int kBlockRows>
class RegisterMicrokernel {
 public:
  using Sum = SumType;
  using Quad = Pack<Sum, 4>;
  static constexpr int kRows = kTileRows, kColumns = kTileColumns, kDepth = kTileDepth;
  static constexpr int kThreads = kRows / kBlockRows * kColumns / 4, kResident = 512 / kThreads;

  template <int kLines>
  struct Panel {
    Quad quads[kDepth][kLines / 4 + 1];  // One more, to spread a line over the memory's banks.

    XDNN_DEVICE void put(int line, int k, float value) {
      reinterpret_cast<Sum*>(quads[k])[line] = Sum(value);
    }
  };

  struct Memory {
    Panel<kRows> lhs;
    Panel<kColumns> rhs;
  };

  static bool takes(DType lhs, DType rhs) {
    return are_integers(lhs, rhs) == std::is_integral_v<Sum>;
  }

  XDNN_DEVICE RegisterMicrokernel(Item item, const Memory&, const Line*, const Operands&)
      : row_quad_(item.thread() / (kColumns / 4) * (kBlockRows / 4)),
        column_quad_(item.thread() % (kColumns / 4)) {}

  XDNN_DEVICE void multiply(const Memory& memory) {
#pragma unroll 2
    for (int k = 0; k < kDepth; ++k) {
      const Quad b = memory.rhs.quads[k][column_quad_];
#pragma unroll
      for (int quad = 0; quad < kBlockRows / 4; ++quad) {
        const Quad a = memory.lhs.quads[k][row_quad_ + quad];
#pragma unroll
        for (int i = 0; i < 16; ++i) sums_[4 * quad + i / 4][i % 4] += a[i / 4] * b[i % 4];
      }
    }
  }

  template <class Store>
  XDNN_DEVICE void drain(Store store) {
#pragma unroll 1
    for (int row = 0; row < kBlockRows; ++row)
      store(4 * row_quad_ + row, 4 * column_quad_, shift(sums_, Quad{}));
  }

 private:
  int row_quad_, column_quad_;
  Quad sums_[kBlockRows] = {};
};

template <class Sum>
using Wide = RegisterMicrokernel<Sum, 128, 64, 16, 8>;
template <class Sum>
using Square = RegisterMicrokernel<Sum, 32, 32, 16, 4>;
template <class Sum>
using Tall = RegisterMicrokernel<Sum, 128, 8, 8, 4>;

AccessPattern choose_access(const Product& product, const Axes& lines, const FactorView& factor,
                            Index Place::* member) {
  const auto distance = [&](const Axes& axes) {
    return axes.empty() ? INT64_MAX : std::abs(axes[0].step.*member);
  };
  const bool along_depth = distance(product.depth) <= distance(lines);
  const Axes& axes = along_depth ? product.depth : lines;
  const bool quads = !axes.empty() && has_aligned_quads(product, axes[0], factor, member);
  AccessPattern access = {along_depth,
                          !quads                   ? 1
                          : axes[0].size % 16 == 0 ? 16
                                                   : 4,
                          false,
                          {1, 1, 1}};
  if (member == &Place::lhs) {
    access.padded = product.padded;
    std::ranges::copy(product.limits, access.limits);
  }
  return access;
}

}  // namespace

TileTask::TileTask(const Product& product, const Operands& operands, int tile_rows,
                   int tile_columns, int tile_depth, Stream& stream)
    : operands(operands),
      origin(product.origin),
      row_tiles(ceil_div(count(product.rows), tile_rows)),
      column_tiles(ceil_div(count(product.columns), tile_columns)),
      parts(operands.parts),
      part_depth(round_up(ceil_div(count(product.depth), operands.parts), tile_depth)),
      lhs_access(choose_access(product, product.rows, operands.lhs, &Place::lhs)),
      rhs_access(choose_access(product, product.columns, operands.rhs, &Place::rhs)),
      result_quads(!product.columns.empty() && operands.output.takes_quads(product.columns[0]) &&
                   (product.columns.size() == 1 || product.columns[0].size % 4 == 0)) {
  const auto digits =
      upload_axes({&product.batch, &product.rows, &product.columns, &product.depth}, stream);
  batch = digits[0], rows = digits[1], columns = digits[2], depth = digits[3];
}

TileKernels general_tiles() {
  static constexpr TileKernel kKernels[] = {tile_kernel<Wide<float>>("float"),
                                            tile_kernel<Square<float>>("float"),
                                            tile_kernel<Tall<float>>("float"),
                                            tile_kernel<Wide<std::int32_t>>("integer"),
                                            tile_kernel<Square<std::int32_t>>("integer"),
                                            tile_kernel<Tall<std::int32_t>>("integer")};
  return kKernels;
}

}  // namespace xdnn::gpu
