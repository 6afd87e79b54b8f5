// AVX2's register tile for an inference layer in f32 with few input channels, as in MobileNet.
// There the general tile spends a quarter of its time starting and finishing each panel. This one
// takes all panels in one call, and has no branch while the sums are in registers: with only
// sixteen of those, a branch makes GCC spill. Both tiles give the same bits.
#pragma once

#include <limits>

#include "cpu/kernels/epilogue/light_steps.h"
#include "cpu/kernels/gemm/prefetcher.h"

namespace xdnn::cpu {
namespace {
namespace short_sums {

constexpr Index kUnrolled = 8, kLongest = 192;
constexpr Index kPanelVectors = 2, kPanelBytes = kPanelVectors * kVectorBytes;

// What follows the bias.
enum class Ending { kNothing, kResidual, kClamp };

// From each of these panels on, computes `Width` vectors of `RowCount` rows.
template <int RowCount, int Width, Ending kEnding>
[[gnu::noinline]] void multiply(const Tile& tile, Index first_row, Index first_panel,
                                Index end_panel, Prefetcher& prefetcher) {
  const Byte* rows[RowCount];
  XDNN_UNROLL
  for (int m = 0; m < RowCount; ++m) rows[m] = tile.a[first_row + m];
  const LightSteps& steps = *tile.steps;
  const float limits[] = {
      0, steps.clamp == LightSteps::Clamp::kRelu6 ? 6 : std::numeric_limits<float>::infinity()};
  const Index first = tile.blocks->a, end = first + 4 * tile.blocks->depth;
  for (Index panel = first_panel; panel < end_panel; ++panel) {
    if (!prefetcher.is_done()) prefetcher.step();
    const Byte* b = tile.b + tile.blocks->b + panel * tile.panel_stride;
    Floats sums[RowCount][Width] = {};
    Index k = first;
    do {
      XDNN_UNROLL
      for (int word = 0; word < kUnrolled; ++word, b += kPanelBytes) {
        Floats columns[Width];
        XDNN_UNROLL
        for (int n = 0; n < Width; ++n) {
          columns[n] = load<Floats>(b + n / kPanelVectors * tile.panel_stride +
                                    n % kPanelVectors * kVectorBytes);
        }
        XDNN_UNROLL
        for (int m = 0; m < RowCount; ++m) {
          const Floats a = splat(load<float>(rows[m] + k + 4 * word));
          XDNN_UNROLL
          for (int n = 0; n < Width; ++n)
            sums[m][n] = Simd::add_product_in_place(sums[m][n], a, columns[n]);
        }
      }
      k += 4 * kUnrolled;
      asm("" : "+r"(k));  // Or GCC advances a separate pointer for each row.
    } while (k != end);
    asm("" : : "r"(limits) : "memory");  // Or they would occupy two registers throughout.
    const Floats floor = splat(limits[0]), ceiling = splat(limits[1]);
    const std::uintptr_t to_residual = steps.to_residual;
    Floats bias[Width];
    XDNN_UNROLL
    for (int n = 0; n < Width; ++n)
      bias[n] = load<Floats>(steps.bias + panel * kPanelBytes + n * kVectorBytes);
    XDNN_UNROLL
    for (int m = 0; m < RowCount; ++m) {
      Byte* c = tile.c[first_row + m] + panel * kPanelBytes;
      XDNN_UNROLL
      for (int n = 0; n < Width; ++n, c += kVectorBytes) {
        Floats v = sums[m][n] + bias[n];
        if constexpr (kEnding == Ending::kResidual)
          v += load<Floats>(reinterpret_cast<const Byte*>(std::uintptr_t(c) + to_residual));
        if constexpr (kEnding == Ending::kClamp) v = Simd::min(ceiling, Simd::max(floor, v));
        store(c, v);
      }
    }
  }
}

// A last, single vector would have too few sums to keep the multipliers busy. So it goes with the
// panel before it, three rows at a time.
template <int RowCount, Ending kEnding>
XDNN_INLINE void multiply_panels(const Tile& tile) {
  const Index vectors = ceil_div(tile.columns, kWordLanes);
  const Index panels = vectors / kPanelVectors, alone = panels - vectors % kPanelVectors;
  Prefetcher prefetcher(tile, panels);
  if (alone > 0) multiply<RowCount, kPanelVectors, kEnding>(tile, 0, 0, alone, prefetcher);
  if (alone == panels) return;
  multiply<3, kPanelVectors + 1, kEnding>(tile, 0, alone, panels, prefetcher);
  multiply<RowCount - 3, kPanelVectors + 1, kEnding>(tile, 3, alone, panels, prefetcher);
}

XDNN_INLINE bool suits(const Tile& tile) {
  const LightSteps* steps = tile.steps;
  if (!steps || !steps->bias || steps->has_curve || tile.accumulate || tile.block_count != 1 ||
      (steps->has_residual && steps->clamp != LightSteps::Clamp::kNone))
    return false;
  const Index depth = tile.blocks->depth;
  return depth > 0 && depth <= kLongest && depth % kUnrolled == 0 && tile.columns > kWordLanes &&
         tile.b_stride == kPanelBytes;
}

template <int RowCount>
XDNN_INLINE void run(const Tile& tile) {
  if (tile.steps->has_residual) return multiply_panels<RowCount, Ending::kResidual>(tile);
  if (tile.steps->clamp != LightSteps::Clamp::kNone)
    return multiply_panels<RowCount, Ending::kClamp>(tile);
  multiply_panels<RowCount, Ending::kNothing>(tile);
}

}  // namespace short_sums
}  // namespace
}  // namespace xdnn::cpu
