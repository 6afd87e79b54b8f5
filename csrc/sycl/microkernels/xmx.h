// The microkernel for Intel's matrix units (XMX): bf16, f16 and 8-bit integers.
//
// `Unit<Element, Sum, kLanes>` is one sub-group's unit. It multiplies 8 rows of 32 bytes by a
// matrix of `kLanes` columns:
//   kSubGroup, group(item)            what the kernel asks for, and a work-item's sub-group
//   A, B, C                           the operands, spread over the sub-group
//   load_a(group, a, source, stride)  from rows that are `stride` elements apart
//   load_b(group, b, source, stride)  from packed rows: each holds, for one column after another,
//                                     4 bytes of neighbours along K
//   clear(group, c), multiply_add(group, c, a, b), store(group, c, target, stride)
#pragma once

#include "gpu/general/tile_loop.h"

namespace xdnn::gpu {

template <template <class, class, int> class UnitOf, class Element, int kLanes>
class XmxMicrokernel {
  static constexpr bool kInteger = std::is_integral_v<Element>;
  static constexpr int kUnitRows = 8, kUnitDepth = 32 / sizeof(Element);
  static constexpr int kPacked = 4 / sizeof(Element);
  // A sub-group's share of the tile.
  static constexpr int kBlockRows = 2 * kLanes, kBlockColumns = 16;
  static constexpr int kDown = kBlockRows / kUnitRows, kAcross = kBlockColumns / kLanes;

 public:
  using Sum = std::conditional_t<kInteger, std::int32_t, float>;
  using Unit = UnitOf<Element, Sum, kLanes>;
  static constexpr int kRows = 128, kColumns = 64, kDepth = 2 * kUnitDepth,
                       kSubGroup = Unit::kSubGroup;
  static constexpr int kThreads = kRows / kBlockRows * kColumns / kBlockColumns * kLanes;

  // A byte less its zero point needs 9 bits. So each row or column gets an `offset` added that
  // makes it a signed byte again, and `drain` takes the offsets out of the sums.
  template <int kLines, bool kIsPacked>
  struct Panel {
    alignas(16) Element values[kLines * kDepth];
    int offsets[kLines], totals[kLines];

    XDNN_DEVICE Element& at(unsigned line, unsigned k) {
      return values[kIsPacked ? (k / kPacked * kLines + line) * kPacked + k % kPacked
                              : line * kDepth + k];
    }

    XDNN_DEVICE void put(int line, int k, float value) {
      if constexpr (kInteger)
        at(line, k) = Element(int(value) + offsets[line]);
      else
        at(line, k) = narrow<Element>(value);
    }

    XDNN_DEVICE void start(Item item, const Line* lines, DType type) {
      for (int line = item.thread(); line < kLines; line += kThreads) {
        offsets[line] = int(lines[line].zero) - (type == DType::kU8 ? 128 : 0);
        totals[line] = 0;
      }
    }

    XDNN_DEVICE void add_to_totals(Item item) {
      for (int line = item.thread(); line < kLines; line += kThreads) {
        int total = 0;
#pragma unroll 4
        for (int k = 0; k < kDepth; ++k) total += at(line, k);
        totals[line] += total - kDepth * offsets[line];
      }
    }
  };

  struct Memory {
    Panel<kRows, false> lhs;
    Panel<kColumns, true> rhs;
    // All sums move to local memory before the epilogue starts, because it would spill their
    // registers.
    Pack<Sum, 4> sums[kRows][kColumns / 4];
  };

  // A byte less its zero point is exact in either 16-bit type, so weight-only products fit too.
  static bool takes(DType lhs, DType rhs) {
    constexpr DType kType = std::is_same_v<Element, BFloat16> ? DType::kBF16 : DType::kF16;
    const auto fits = [](DType type) { return is_byte(type) || type == kType; };
    return are_integers(lhs, rhs) == kInteger && fits(lhs) && fits(rhs);
  }

  XDNN_DEVICE XmxMicrokernel(Item item, Memory& memory, const Line* lines, const Operands& operands)
      : item_(item), memory_(memory), block_(Unit::group(item).get_group_linear_id()) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) Unit::clear(Unit::group(item), sums_[i]);
    if constexpr (kInteger) {
      memory.lhs.start(item, lines, operands.lhs.type);
      memory.rhs.start(item, lines + kRows, operands.rhs.type);
      item.barrier();
    }
  }

  XDNN_DEVICE void multiply(Memory&) {
    const auto group = Unit::group(item_);
#pragma unroll 1
    for (int k = 0; k < kDepth; k += kUnitDepth) {
      typename Unit::B b[kAcross];
#pragma unroll
      for (int j = 0; j < kAcross; ++j)
        Unit::load_b(group, b[j], &memory_.rhs.at(column() + j * kLanes, k), kColumns * kPacked);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        typename Unit::A a;
        Unit::load_a(group, a, &memory_.lhs.at(row() + i * kUnitRows, k), kDepth);
#pragma unroll
        for (int j = 0; j < kAcross; ++j)
          Unit::multiply_add(group, sums_[i * kAcross + j], a, b[j]);
      }
    }
    if constexpr (kInteger) {
      memory_.lhs.add_to_totals(item_);
      memory_.rhs.add_to_totals(item_);
      depth_ += kDepth;
    }
  }

  template <class Store>
  XDNN_DEVICE void drain(Store store) {
    const auto group = Unit::group(item_);
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      const int m = row() + i / kAcross * kUnitRows, n = column() + i % kAcross * kLanes;
      Unit::store(group, sums_[i], &memory_.sums[m][n / 4][0], kColumns);
    }
    item_.barrier();
#pragma unroll 1
    for (int i = 4 * item_.thread(); i < kRows * kColumns; i += 4 * kThreads) {
      const int m = i / kColumns, n = i % kColumns;
      store(m, n, without_offsets(memory_.sums[m][n / 4], m, n));
    }
  }

 private:
  XDNN_DEVICE int row() const { return block_ / (kColumns / kBlockColumns) * kBlockRows; }
  XDNN_DEVICE int column() const { return block_ % (kColumns / kBlockColumns) * kBlockColumns; }

  // sum(a b) = sum((a + p) (b + q)) - q sum(a) - p sum(b) - depth p q, modulo 2^32.
  XDNN_DEVICE Pack<Sum, 4> without_offsets(Pack<Sum, 4> sums, int m, int n) const {
    if constexpr (kInteger) {
      const std::uint32_t p = memory_.lhs.offsets[m];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const std::uint32_t q = memory_.rhs.offsets[n + i];
        sums[i] -= q * memory_.lhs.totals[m] + p * memory_.rhs.totals[n + i] + depth_ * p * q;
      }
    }
    return sums;
  }

  Item item_;
  Memory& memory_;
  int block_, depth_ = 0;
  typename Unit::C sums_[kDown * kAcross];
};

template <template <class, class, int> class Unit, int kLanes, int kSpeed = 3>
TileKernels xmx_tiles() {
  static constexpr TileKernel kKernels[] = {
      tile_kernel<XmxMicrokernel<Unit, BFloat16, kLanes>>("bf16 XMX", kSpeed),
      tile_kernel<XmxMicrokernel<Unit, Float16, kLanes>>("f16 XMX", kSpeed),
      tile_kernel<XmxMicrokernel<Unit, std::int8_t, kLanes>>("int8 XMX", kSpeed)};
  return kKernels;
}

}  // namespace xdnn::gpu
