// The two kinds of kernel that compute a product, and what they are given.
#pragma once

#include <span>

#include "gpu/device/epilogue.h"
#include "gpu/general/axis_table.h"
#include "gpu/general/column_steps.h"

namespace xdnn::gpu {

struct FactorView {
  const Byte* data;
  const std::int32_t* zero;  // May be null.
  DType type;
};

// Where sums go: through the epilogue or, if K is split into parts, to one array of the result's
// shape for each part.
struct SumTarget {
  Epilogue epilogue;
  Divisor64 columns;
  Byte* partial_sums;
  Index elements;

  // Whether four steps along `axis`, from a multiple of four, stay neighbours in a row.
  bool takes_quads(const Axis& axis) const {
    return axis.step.result == 1 && (axis.size <= columns.value() || columns.value() % 4 == 0);
  }

  // `Sum` is float or int32_t. The first `count` sums belong to `index` and its neighbours.
  template <class Sum>
  XDNN_DEVICE void store(Index part, Index index, Pack<Sum, 4> sums, int count) const {
    constexpr bool kInteger = std::is_integral_v<Sum>;
    if (partial_sums || (kInteger && epilogue.wraps())) {
      Sum* target = reinterpret_cast<Sum*>(global(partial_sums ? partial_sums : epilogue.result)) +
                    part * elements + index;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < count) target[i] = sums[i];
      }
    } else {
      const Index column = columns.take(index);
      epilogue.store4(index, column,
                      {float(sums[0]), float(sums[1]), float(sums[2]), float(sums[3])}, count);
    }
  }

  // The same for sums whose places are `index_of(i)`: neighbours only if `together`.
  template <class Sum, class IndexOf>
  XDNN_DEVICE void store(Index part, IndexOf index_of, Pack<Sum, 4> sums, int count,
                         bool together) const {
#pragma unroll 1
    for (int i = 0; i < (together ? 1 : count); ++i) {
      store(part, index_of(i), sums, together ? count : 1);
      sums = {sums[1], sums[2], sums[3], 0};
    }
  }
};

// What all the products of a contraction share.
struct Operands {
  FactorView lhs, rhs;
  SumTarget output;
  Index parts;
  ColumnSteps steps = {};
};

// Such factors have int32 sums, and all others float sums.
inline bool are_integers(DType lhs, DType rhs) { return is_byte(lhs) && is_byte(rhs); }

// Whether `factor` can be read in aligned runs of `length` elements along `axis`. That axis must be
// contiguous and meet no padding, and its size and all other offsets must be multiples of `length`.
// `member` selects the factor's offset in a `Place`.
bool has_aligned_runs(const Product& product, const Axis& axis, const FactorView& factor,
                      Index Place::* member, Index length);

// The tile loop (tile_loop.h) with one microkernel.
struct TileKernel {
  const char* name;
  int rows, columns, depth;
  int word_bits;        // Of its offsets and positions (reach.h).
  double speed;         // On full tiles, relative to the general microkernels.
  int cores, resident;  // It expects so many cores, with so many work-groups on each.
  bool (*takes)(DType lhs, DType rhs);
  void (*run)(const Product&, const Operands&, Stream&);
  double unaligned_speed = speed;  // If a factor cannot be read 16 bytes at a time.
};

using TileKernels = std::span<const TileKernel>;

TileKernels general_tiles();

// The strip kernel (strips.cc), for depthwise layers and other products too thin to fill a tile.
struct StripWork {
  Index threads;
  double cost;  // For each term along K, in a tile kernel's multiplications.
};

StripWork strip_work(const Product& product);
void run_strips(const Product& product, const Operands& operands, Stream& stream);

}  // namespace xdnn::gpu
