// The statistics of a block's rows.
//
// One pass sums x and its squares. That gives the variance without cancellation if the mean is
// small beside the spread, as it usually is. Any other row is summed again, less the mean found so
// far. A third pass brings a flat row's mean to exactly its value, and its variance to 0.
#pragma once

#include "cpu/kernels/contracts/norm.h"
#include "cpu/kernels/rows/pairs.h"
#include "cpu/kernels/simd/math.h"

namespace xdnn::cpu {
namespace {

constexpr int kMostPasses = 3;

// Calls `body(m, offset)` for each row, with the offset of its scale, bias and their gradients.
template <class Body>
XDNN_INLINE void for_rows(const NormBlock& block, Body body) {
  const Index stride = block.scale.stride, end = block.period * stride;
  for (Index m = 0, offset = 0; m < block.rows; ++m) {
    body(m, offset);
    offset = offset + stride == end ? 0 : offset + stride;
  }
}

// For each row, the sums in each lane of d = x - shift, d * d, g and g * d.
struct LaneSums {
  Floats values[kMaxBlockRows], squares[kMaxBlockRows];
  Floats gradients[kMaxBlockRows], products[kMaxBlockRows];
  float shift[kMaxBlockRows];
  std::int32_t again[kMaxBlockRows];  // Whether the row needs another pass.
};

// RMS norm has one pass, which needs no mean.
enum class PassKind { kUncentred, kFirst, kShifted };

template <DType X, DType Dy, bool kBackward, PassKind kPass>
[[gnu::flatten, gnu::noinline]] void sum_rows(const NormBlock& arguments, LaneSums& sums) {
  const NormBlock block = arguments;
  const RowWalk walk(block.columns);
  for_rows(block, [&](Index m, Index scale_offset) {
    const Byte *x = block.x[m], *dy = kBackward ? block.dy[m] : nullptr;
    const Byte* scale = block.scale.data + scale_offset;
    if constexpr (kPass == PassKind::kShifted) {
      if (!sums.again[m]) return;
      // If the sum overflowed, any value of the row is a better guess at its mean.
      if (!__builtin_isfinite(sums.shift[m])) sums.shift[m] = Place{0}.load<X>(x).low[0];
    }
    const Pair shift(kPass == PassKind::kShifted ? sums.shift[m] : 0);
    Floats values = {}, squares = {}, gradients = {}, products = {};
    const Index next = m * block.next_stride;
    walk([&](const auto& place) {
      if (kPass != PassKind::kShifted && block.only_measured) {
        place.template prefetch<X>(block.next_x + next * size_of(X));
        place.template prefetch<Dy>(block.next_second + next * size_of(Dy));
      }
      const Pair d = place.terms(place.template load<X>(x) - shift);
      values += d.folded();
      squares += (d * d).folded();
      if constexpr (kBackward) {
        const Pair g = place.terms(place.template load<Dy>(dy) * place.load(scale));
        gradients += g.folded();
        products += (g * d).folded();
      }
    });
    sums.squares[m] = squares;
    if constexpr (kPass != PassKind::kUncentred) sums.values[m] = values;
    if constexpr (kBackward) sums.products[m] = products;
    if constexpr (kBackward && kPass != PassKind::kUncentred) sums.gradients[m] = gradients;
  });
}

XDNN_INLINE bool any_lane(Ints mask) {
  std::uint64_t any = 0;
  for (int i = 0; i < kLanes<std::uint64_t>; ++i) any |= Vector<std::uint64_t>(mask)[i];
  return any;
}

// Turns the sums into moments, with a row in each lane. Returns whether any needs another pass.
[[gnu::flatten, gnu::noinline]] bool conclude(const NormBlock& block, LaneSums& sums,
                                              bool first_pass, Moments& moments) {
  const float count = float(block.columns);
  const bool centred = block.centred, backward = block.dy.data;
  Ints any_again = {};
  for (Index m = 0, rows = block.rows; m < rows; m += kWordLanes) {
    if (!first_pass && !any_lane(load<Ints>(sums.again + m))) continue;
    const auto mean_of = [&](const Floats* lanes) {
      return row_totals(lanes + m, rows - m) / count;
    };
    const Floats shift = first_pass ? Floats{} : load<Floats>(sums.shift + m);
    const Floats mean = centred ? mean_of(sums.values) : Floats{}, square = mean_of(sums.squares);
    const Floats rounded_mean = shift + mean;
    const Ints finite = square < Math<float>::kInfinity;
    const Floats variance = finite ? square - mean * mean : square;
    // The comparison lets cancellation magnify the variance's error by at most 1.5.
    const Ints again = (mean != 0) & ~(finite & (2 * mean * mean < variance));
    any_again |= again;
    store(sums.again + m, again);
    store(sums.shift + m, again ? rounded_mean : shift);
    store(moments.mean + m, rounded_mean);
    store(moments.mean_rest + m, mean - (rounded_mean - shift));
    store(moments.variance + m, variance < 0 ? Floats{} : variance);
    if (!backward) continue;
    const Floats gradient_mean = centred ? mean_of(sums.gradients) : Floats{};
    store(moments.gradient_mean + m, gradient_mean);
    store(moments.covariance + m, mean_of(sums.products) - mean * gradient_mean);
  }
  return any_lane(any_again);
}

template <DType X, DType Dy, bool kBackward>
void measure_as(const NormBlock& block, Moments& moments) {
  LaneSums sums;
  (block.centred ? sum_rows<X, Dy, kBackward, PassKind::kFirst>
                 : sum_rows<X, Dy, kBackward, PassKind::kUncentred>)(block, sums);
  for (int pass = 1; conclude(block, sums, pass == 1, moments) && pass < kMostPasses; ++pass)
    sum_rows<X, Dy, kBackward, PassKind::kShifted>(block, sums);
}

void measure(const NormBlock& block, Moments& moments) {
  with_float_type(block.x.type, [&]<DType X>(TypeTag<X>) {
    if (!block.dy.data) return measure_as<X, X, false>(block, moments);
    with_float_type(block.dy.type,
                    [&]<DType Dy>(TypeTag<Dy>) { measure_as<X, Dy, true>(block, moments); });
  });
}

}  // namespace
}  // namespace xdnn::cpu
