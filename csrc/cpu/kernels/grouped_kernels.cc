// The microkernels for groups that are no wider than a vector. contracts/microkernel.h says what
// they compute.
//
// A vector holds the channels of whole groups, whose size is a power of two. So the channels in
// lane n's group are the lanes `n ^ r`, for each r below that size. Keeping separate sums for each
// r means that lanes are shuffled once at the end, and not for every multiply-add.
#include "cpu/kernels/gemm/prefetcher.h"

namespace xdnn::cpu {
namespace {

template <int R, int... Lane>
XDNN_INLINE Floats exchange(Floats v, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(v, v, (Lane ^ R)...);
}

template <int R>
XDNN_INLINE Floats exchange(Floats v) {
  return exchange<R>(v, std::make_integer_sequence<int, kLanes<float>>{});
}

// Calls `body` with 0 to Count - 1 as compile-time constants.
template <int Count, class Body>
XDNN_INLINE void for_constants(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

// The registers hold the sums of `kRows` rows, for `kCount` values of r.
template <Form kForm, int Group>
struct GroupedShape {
  // With only 16 registers, the gradient has too few for four values of r at once.
  static constexpr int kCount = smaller(Group, kForm == Form::kGrouped ? 4 : kRegisters / 8);
  static constexpr int kRows = smaller(kRegisters * 3 / 4 / kCount, 6);
};

// Adds up `A[m] * factor(block, r)` over the blocks.
template <int RowCount, int Count, class Factor>
XDNN_INLINE void sum_blocks(const Tile& tile, const Byte* const* a, Index offset,
                            Floats (&sums)[RowCount][Count], Factor factor) {
  const Byte* rows[RowCount];
  XDNN_UNROLL
  for (int m = 0; m < RowCount; ++m) rows[m] = a[m] + offset;
  for (const Block* block = tile.blocks; block != tile.blocks + tile.block_count; ++block) {
    const auto value = [&](int m) { return load<Floats>(rows[m] + block->a); };
    // The operand with fewer vectors stays in registers.
    if constexpr (RowCount < Count) {
      for_constants<Count>([&](auto r) {
        for_constants<RowCount>([&](auto m) { sums[m][r] += value(m) * factor(*block, r); });
      });
    } else {
      for_constants<RowCount>([&](auto m) {
        for_constants<Count>([&](auto r) { sums[m][r] += value(m) * factor(*block, r); });
      });
    }
  }
}

// One vector of columns, in RowCount rows from `first`.
template <int Group, int RowCount>
XDNN_INLINE void grouped_vector(const Tile& tile, Index first, Index vector) {
  constexpr int kCount = GroupedShape<Form::kGrouped, Group>::kCount;
  const Index offset = vector * kVectorBytes;
  for_constants<Group / kCount>([&](auto round) {
    constexpr int kFirst = round() * kCount;
    const Byte* panel = tile.b + vector * tile.panel_stride + kFirst * kVectorBytes;
    Floats sums[RowCount][kCount] = {};
    sum_blocks(tile, tile.a + first, offset, sums, [&](const Block& block, int r) {
      return load<Floats>(panel + block.b + r * kVectorBytes);
    });
    XDNN_UNROLL
    for (int m = 0; m < RowCount; ++m) {
      Floats total = sums[m][0] + exchange<1>(sums[m][1]);
      if constexpr (kCount == 4) total += exchange<2>(sums[m][2]) + exchange<3>(sums[m][3]);
      total = exchange<kFirst>(total);
      Byte* c = tile.c[first + m] + offset;
      store(c, kFirst > 0 || tile.accumulate ? total + load<Floats>(c) : total);
    }
  });
}

template <int Group, int RowCount>
XDNN_INLINE void grouped_gradient_vector(const Tile& tile, Index first, Index vector) {
  constexpr int kCount = GroupedShape<Form::kGroupedGradient, Group>::kCount;
  const Index offset = vector * kVectorBytes;
  const Byte* b = tile.b + offset;
  for_constants<Group / kCount>([&](auto round) {
    constexpr int kFirst = round() * kCount;
    Floats sums[RowCount][kCount] = {};
    sum_blocks(tile, tile.a + first, offset, sums, [&](const Block& block, auto r) {
      return exchange<r()>(exchange<kFirst>(load<Floats>(b + block.b)));
    });
    XDNN_UNROLL
    for (int m = 0; m < RowCount; ++m) {
      Byte* c = tile.c[first + m] + (vector * Group + kFirst) * kVectorBytes;
      XDNN_UNROLL
      for (int r = 0; r < kCount; ++r, c += kVectorBytes)
        store(c, tile.accumulate ? sums[m][r] + load<Floats>(c) : sums[m][r]);
    }
  });
}

// Takes all rows past one vector of columns of B, while that is in the first-level cache.
template <Form kForm, int Group>
[[gnu::flatten]] void grouped_tile(const Tile& arguments) {
  const Tile tile = arguments;
  constexpr int kRows = GroupedShape<kForm, Group>::kRows;
  const Index height = even_piece(tile.runs, kRows),
              vectors = ceil_div(tile.columns, kLanes<float>);
  Prefetcher prefetcher(tile, vectors * ceil_div(tile.runs, kRows));
  for (Index vector = 0; vector < vectors; ++vector) {
    for (Index first = 0; first < tile.runs; first += height) {
      prefetcher.step();
      with_constant<kRows>(smaller(tile.runs - first, height), [&](auto rows) {
        if constexpr (kForm == Form::kGrouped) {
          grouped_vector<Group, rows()>(tile, first, vector);
        } else {
          grouped_gradient_vector<Group, rows()>(tile, first, vector);
        }
      });
    }
  }
}

template <Form kForm, int Group>
constexpr Microkernel grouped_kernel(const char* name) {
  return {.name = name,
          .form = kForm,
          .a_type = DType::kF32,
          .b_type = DType::kF32,
          .sum_type = DType::kF32,
          .rows = 12,
          .columns = kLanes<float>,
          .column_step = kLanes<float>,
          .run = grouped_tile<kForm, Group>,
          .depth_step = Group};
}

struct GroupedKernels {
  Microkernel list[8];
  Index count;
};

// Adds the two kernels for groups of this size, if such a group fits a vector.
template <int Group>
constexpr void add_group_size([[maybe_unused]] GroupedKernels& kernels,
                              [[maybe_unused]] const char* name,
                              [[maybe_unused]] const char* gradient_name) {
  if constexpr (Group <= kLanes<float>) {
    kernels.list[kernels.count++] = grouped_kernel<Form::kGrouped, Group>(name);
    kernels.list[kernels.count++] = grouped_kernel<Form::kGroupedGradient, Group>(gradient_name);
  }
}

constexpr GroupedKernels kGrouped = [] {
  GroupedKernels kernels = {};
  add_group_size<2>(kernels, "f32 groups of 2", "f32 gradient of groups of 2");
  add_group_size<4>(kernels, "f32 groups of 4", "f32 gradient of groups of 4");
  add_group_size<8>(kernels, "f32 groups of 8", "f32 gradient of groups of 8");
  add_group_size<16>(kernels, "f32 groups of 16", "f32 gradient of groups of 16");
  return kernels;
}();

}  // namespace

namespace XDNN_ISA {

extern const KernelSet kGroupedKernels = {kGrouped.list, kGrouped.count};

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
