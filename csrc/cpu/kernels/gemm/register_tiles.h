// The register-tiled microkernels. contracts/microkernel.h says what they compute.
#pragma once

#include <type_traits>

#include "cpu/kernels/epilogue/light_steps.h"
#include "cpu/kernels/gemm/prefetcher.h"
#include "cpu/kernels/gemm/short_sums.h"

namespace xdnn::cpu {
namespace {

// An `Arithmetic` names the operands' types, and defines the multiply-add: one word of A, repeated
// in every lane, times a vector of B's words, added to a vector of sums. A word holds `kPack`
// values along K.
template <class Real, DType Type>
struct FloatArithmetic {
  using Word = Real;
  using Sum = Real;
  static constexpr DType kA = Type, kB = Type, kSum = Type;
  static constexpr int kPack = 1;
  static XDNN_INLINE Vector<Sum> add_product(Vector<Sum> sum, Vector<Word> a, Vector<Word> b) {
    if constexpr (Type == DType::kF32) return Simd::add_product_in_place(sum, a, b);
    return sum + a * b;
  }
};

using F32Arithmetic = FloatArithmetic<float, DType::kF32>;
using F64Arithmetic = FloatArithmetic<double, DType::kF64>;

// Sums are unsigned so that they wrap.
template <DType A, DType B>
struct IntegerTypes {
  using Word = std::uint32_t;
  using Sum = std::uint32_t;
  static constexpr DType kA = A, kB = B, kSum = DType::kI32;
  static constexpr int kPack = 4 / size_of(A);
};

struct Bf16Types {
  using Word = std::uint32_t;
  using Sum = float;
  static constexpr DType kA = DType::kBF16, kB = DType::kBF16, kSum = DType::kF32;
  static constexpr int kPack = 2;
};

// 8-bit operands widened to 16 bits: the 8-bit multiply of AVX2 would saturate.
struct I16Arithmetic : IntegerTypes<DType::kI16, DType::kI16> {
  static XDNN_INLINE Words add_product(Words sum, Words a, Words b) {
    return Simd::add_in_place(sum, Simd::multiply_add_pairs(a, b));
  }
};

// With B between -64 and 64, that multiply's sum of two products does fit its 16 bits.
struct SevenBitArithmetic : IntegerTypes<DType::kU8, DType::kI8> {
  static constexpr WeightBound kBound = WeightBound::kSevenBits;
  static XDNN_INLINE Words add_product(Words sum, Words a, Words b) {
    return Simd::add_in_place(sum, Simd::add_pairs(Simd::multiply_add_bytes(a, b)));
  }
};

// If four products fit too, two words of K share the multiply that widens them.
struct SmallQuadsArithmetic : SevenBitArithmetic {
  static constexpr WeightBound kBound = WeightBound::kSmallQuads;
  static XDNN_INLINE Words add_two_products(Words sum, Words a, Words b, Words next_a,
                                            Words next_b) {
    const auto quads = Simd::multiply_add_bytes(a, b) + Simd::multiply_add_bytes(next_a, next_b);
    return Simd::add_in_place(sum, Simd::add_pairs(quads));
  }
};

template <class Arithmetic>
constexpr WeightBound kBoundOf = [] {
  if constexpr (requires { Arithmetic::kBound; }) return Arithmetic::kBound;
  return WeightBound::kNone;
}();

template <class Sum, int RowCount, int Width>
XDNN_INLINE void add_old_sums(Byte* const* rows, Index offset,
                              Vector<Sum> (&sums)[RowCount][Width]) {
  XDNN_UNROLL
  for (int m = 0; m < RowCount; ++m) {
    XDNN_UNROLL
    for (int n = 0; n < Width; ++n)
      sums[m][n] += load<Vector<Sum>>(rows[m] + offset + n * kVectorBytes);
  }
}

template <class Sum, int RowCount, int Width>
XDNN_INLINE void store_sums(Byte* const* rows, Index offset, Vector<Sum> (&sums)[RowCount][Width]) {
  XDNN_UNROLL
  for (int m = 0; m < RowCount; ++m) {
    Byte* c = rows[m] + offset;
    XDNN_UNROLL
    for (int n = 0; n < Width; ++n) store(c + n * kVectorBytes, sums[m][n]);
  }
}

// Adds the products of one or two words of a row of A.
template <class Arithmetic, class Sums, class Columns, int Count, int Width>
XDNN_INLINE void add_to_row(Sums (&sums)[Width], const Byte* row,
                            Columns (&columns)[Count][Width]) {
  using Word = typename Arithmetic::Word;
  const Columns a = splat(load<Word>(row));
  XDNN_UNROLL
  for (int n = 0; n < Width; ++n) {
    if constexpr (Count == 1) {
      sums[n] = Arithmetic::add_product(sums[n], a, columns[0][n]);
    } else {
      const Columns next_a = splat(load<Word>(row + sizeof(Word)));
      sums[n] = Arithmetic::add_two_products(sums[n], a, columns[0][n], next_a, columns[1][n]);
    }
  }
}

// The words of a row of A between two steps of the prefetcher.
constexpr Index kPrefetchPeriod = 16;

// RowCount rows by Width vectors of one panel. The loop takes `Unrolled` words of K at once.
template <class Arithmetic, int RowCount, int Width, int Unrolled>
[[gnu::noinline]] void outer_panel(const Tile& tile, const Byte* panel, Index c_offset,
                                   Prefetcher& prefetcher) {
  using Word = typename Arithmetic::Word;
  using Sum = typename Arithmetic::Sum;
  constexpr Index kWordBytes = sizeof(Word);
  constexpr int kAtOnce = kBoundOf<Arithmetic> == WeightBound::kSmallQuads ? 2 : 1;
  Vector<Sum> sums[RowCount][Width] = {};
  const Byte* rows[RowCount];
  XDNN_UNROLL
  for (int m = 0; m < RowCount; ++m) rows[m] = tile.a[m];
  XDNN_UNROLL
  for (int i = 0; i < RowCount * Width; ++i)
    Simd::claim_line(tile.c[i / Width] + c_offset + i % Width * kVectorBytes);
  const Index b_stride = tile.b_stride;
  for (const Block* block = tile.blocks; block != tile.blocks + tile.block_count; ++block) {
    const Byte* b = panel + block->b;
    const Index end = block->a + block->depth * size_of(Arithmetic::kA);
    Index k = block->a;
    do {
      const Index pause =
          prefetcher.is_done() ? end : smaller(k + kPrefetchPeriod * kWordBytes, end);
      prefetcher.step();
      // Takes one word of K, or two at once.
      const auto add_products = [&](Index word, auto count) __attribute__((always_inline)) {
        constexpr int kCount = count();
        Vector<Word> columns[kCount][Width];
        XDNN_UNROLL
        for (int i = 0; i < kCount; ++i, b += b_stride) {
          XDNN_UNROLL
          for (int n = 0; n < Width; ++n) columns[i][n] = load<Vector<Word>>(b + n * kVectorBytes);
        }
        XDNN_UNROLL
        for (int m = 0; m < RowCount; ++m)
          add_to_row<Arithmetic>(sums[m], rows[m] + k + word * kWordBytes, columns);
      };
      if constexpr (Unrolled > 1) {
        for (const Index last = pause - Unrolled * kWordBytes; k <= last;
             k += Unrolled * kWordBytes) {
          XDNN_UNROLL
          for (int word = 0; word < Unrolled; word += kAtOnce)
            add_products(word, std::integral_constant<int, kAtOnce>());
          asm("" : "+r"(k));  // Or GCC advances a separate pointer for each row.
        }
      }
      for (; k != pause; k += kWordBytes) add_products(0, std::integral_constant<int, 1>());
    } while (k != end);
  }
  if (tile.accumulate) add_old_sums<Sum>(tile.c, c_offset, sums);
  if constexpr (std::is_same_v<Sum, float>) {
    if (tile.steps) apply_light_steps(*tile.steps, tile.c, c_offset, sums);
    if (tile.steps && tile.steps->has_curve) {
      // Loading them back from C would stall wherever its rows are a multiple of 4 kB apart.
      Floats copies[RowCount * Width];
      XDNN_UNROLL
      for (int i = 0; i < RowCount * Width; ++i) copies[i] = sums[i / Width][i % Width];
      return finish_light_steps(tile.steps, tile.c, RowCount, c_offset, Width * kVectorBytes,
                                copies);
    }
  }
  store_sums<Sum>(tile.c, c_offset, sums);
}

template <class Arithmetic, int MaxRows, int MaxWidth>
void outer_tile(const Tile& tile) {
  with_constant<MaxRows>(tile.runs, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    // A core that another thread shares is short of instruction slots, of which unrolling saves
    // some. It also makes the build longer, so only the usual tiles have it.
    constexpr int kShortest = MaxRows - (Arithmetic::kA == DType::kF32);
    constexpr int kUnrolled =
        kRows >= kShortest && kVectorBytes > 16 && Arithmetic::kA != DType::kF64 ? 4 : 1;
    if constexpr (std::is_same_v<Arithmetic, F32Arithmetic> && kUnrolled > 1 &&
                  MaxWidth == short_sums::kPanelVectors && kRegisters == 16) {
      if (short_sums::suits(tile)) return short_sums::run<kRows>(tile);
    }
    const Index vectors = ceil_div(tile.columns, kLanes<typename Arithmetic::Sum>);
    const Byte* panel = tile.b;
    Prefetcher prefetcher(tile, ceil_div(vectors, MaxWidth), kPrefetchPeriod * Arithmetic::kPack);
    for (Index first = 0; first < vectors; first += MaxWidth, panel += tile.panel_stride) {
      with_constant<MaxWidth>(vectors - first, [&](auto width) {
        outer_panel<Arithmetic, kRows, width(), kUnrolled>(tile, panel, first * kVectorBytes,
                                                           prefetcher);
      });
    }
  });
}

template <int RowCount, int Columns>
[[gnu::noinline]] void dot_panel(const Tile& tile, const Byte* panel, Index c_offset) {
  Floats sums[RowCount][4] = {};
  for (const Block* block = tile.blocks; block != tile.blocks + tile.block_count; ++block) {
    const Byte* b = panel + block->b;
    const Index end = block->a + block->depth * 4;
    for (Index k = block->a; k != end; k += kVectorBytes, b += tile.b_stride) {
      XDNN_UNROLL
      for (int m = 0; m < RowCount; ++m) {
        const Floats a = load<Floats>(tile.a[m] + k);
        XDNN_UNROLL
        for (int n = 0; n < Columns; ++n) sums[m][n] += a * load<Floats>(b + n * kVectorBytes);
      }
    }
  }
  XDNN_UNROLL
  for (int m = 0; m < RowCount; ++m) {
    const auto totals = sum_lanes<float>(sums[m]);
    auto* c = reinterpret_cast<float*>(tile.c[m] + c_offset);
    XDNN_UNROLL
    for (int n = 0; n < Columns; ++n) c[n] = tile.accumulate ? c[n] + totals[n] : totals[n];
  }
}

template <int MaxRows, int MaxColumns>
void dot_tile(const Tile& tile) {
  Prefetcher(tile, 1).step();
  with_constant<MaxRows>(tile.runs, [&](auto rows) {
    const Byte* panel = tile.b;
    for (Index first = 0; first < tile.columns; first += MaxColumns, panel += tile.panel_stride) {
      with_constant<MaxColumns>(tile.columns - first, [&](auto columns) {
        dot_panel<decltype(rows)::value, columns()>(tile, panel, first * 4);
      });
    }
  });
}

template <class Real, int RowCount, int Width>
XDNN_INLINE void depthwise_columns(const Tile& tile, Index offset) {
  using V = Vector<Real>;
  V sums[RowCount][Width] = {};
  const Byte* rows[RowCount];
  XDNN_UNROLL
  for (int m = 0; m < RowCount; ++m) rows[m] = tile.a[m] + offset;
  const Byte* b = tile.b + offset;
  for (const Block* block = tile.blocks; block != tile.blocks + tile.block_count; ++block) {
    XDNN_UNROLL
    for (int n = 0; n < Width; ++n) {
      const V weights = load<V>(b + block->b + n * kVectorBytes);
      XDNN_UNROLL
      for (int m = 0; m < RowCount; ++m) {
        sums[m][n] += load<V>(rows[m] + block->a + n * kVectorBytes) * weights;
      }
    }
  }
  if (tile.accumulate) add_old_sums<Real>(tile.c, offset, sums);
  store_sums<Real>(tile.c, offset, sums);
}

template <class Real, int MaxRows>
[[gnu::flatten, gnu::noinline]] void depthwise_tile(const Tile& tile) {
  with_constant<MaxRows>(tile.runs, [&](auto rows) {
    // Few rows need more columns to hide the latency of a multiply-add.
    constexpr int kWidth = rows() <= 3 ? 4 : 2;
    const Index bytes = round_up(tile.columns * sizeof(Real), kVectorBytes);
    Prefetcher prefetcher(tile, bytes / (kWidth * kVectorBytes) + 1);
    prefetcher.step();
    Index offset = 0;
    for (; offset + kWidth * kVectorBytes <= bytes; offset += kWidth * kVectorBytes) {
      depthwise_columns<Real, rows(), kWidth>(tile, offset);
      prefetcher.step();
    }
    for (; offset < bytes; offset += kVectorBytes) depthwise_columns<Real, rows(), 1>(tile, offset);
  });
}

template <class Arithmetic, int RowCount, int Width>
constexpr Microkernel outer_kernel(const char* name) {
  constexpr Index kStep = kLanes<typename Arithmetic::Sum>;
  return {.name = name,
          .form = Form::kOuter,
          .a_type = Arithmetic::kA,
          .b_type = Arithmetic::kB,
          .sum_type = Arithmetic::kSum,
          .rows = RowCount,
          .columns = Width * kStep,
          .column_step = kStep,
          .run = outer_tile<Arithmetic, RowCount, Width>,
          .depth_pack = Arithmetic::kPack,
          .depth_step = Arithmetic::kPack,
          .needed_bound = kBoundOf<Arithmetic>};
}

// The tile that fills the registers, and a taller one for fewer columns.
constexpr int kWideVectors = kRegisters / 8, kNarrowVectors = kWideVectors - 1;

template <class Arithmetic, int RowCount = 6>
constexpr Microkernel wide_kernel(const char* name) {
  return outer_kernel<Arithmetic, RowCount, kWideVectors>(name);
}

template <class Arithmetic>
constexpr Microkernel narrow_kernel(const char* name) {
  return outer_kernel<Arithmetic, 8, kNarrowVectors>(name);
}

constexpr Microkernel dot_kernel(const char* name) {
  constexpr int kRows = kRegisters == 32 ? 6 : 4, kColumns = kRegisters == 32 ? 4 : 3;
  return {.name = name,
          .form = Form::kDot,
          .a_type = DType::kF32,
          .b_type = DType::kF32,
          .sum_type = DType::kF32,
          .rows = kRows,
          .columns = kColumns,
          .column_step = 1,
          .run = dot_tile<kRows, kColumns>,
          .depth_pack = kLanes<float>,
          .depth_step = kLanes<float>};
}

template <class Arithmetic>
constexpr Microkernel depthwise_kernel(const char* name) {
  using Real = typename Arithmetic::Sum;
  return {.name = name,
          .form = Form::kDepthwise,
          .a_type = Arithmetic::kA,
          .b_type = Arithmetic::kB,
          .sum_type = Arithmetic::kSum,
          .rows = 6,
          .columns = 2 * kLanes<Real>,
          .column_step = kLanes<Real>,
          .run = depthwise_tile<Real, 6>};
}

}  // namespace
}  // namespace xdnn::cpu
