// The statistics of a block's rows.
//
// One pass sums x and its squares. That gives the variance without cancellation if the mean is
// small beside the spread, as it usually is. Any other row is summed again, less the mean found so
// far. A third pass brings a flat row's mean to exactly its value, and its variance to 0.
#pragma once

#include "cpu/kernels/contracts/norm.h"
#include "cpu/kernels/rows/pairs.h"

namespace xdnn::cpu {
namespace {

constexpr int kMostPasses = 3;

// For a vector's worth of rows, the sums in each lane of d = x - shift, d * d, g and g * d.
struct LaneSums {
  Floats values[kWordLanes], squares[kWordLanes], gradients[kWordLanes], products[kWordLanes];
};

XDNN_INLINE bool any_lane(Ints mask) {
  std::uint64_t any = 0;
  for (int i = 0; i < kLanes<std::uint64_t>; ++i) any |= Vector<std::uint64_t>(mask)[i];
  return any;
}

XDNN_INLINE Ints is_finite(Floats v) { return (Words(v) & 0x7f800000) != 0x7f800000; }

template <DType X, DType Dy, bool kBackward, bool kCentred>
class RowMeasurer {
 public:
  XDNN_INLINE explicit RowMeasurer(const NormBlock& block) : block_(block), walk_(block.columns) {}

  // The rows from `first` on, one in each lane.
  XDNN_INLINE void measure(Index first, Moments& moments) {
    const Index rows = smaller(block_.rows - first, kWordLanes);
    const Index first_scale = kBackward && block_.period > 1 ? first % block_.period : 0;
    const auto for_rows = [&](auto body) {
      for (Index m = 0, scale = first_scale; m < rows; ++m) {
        body(m, scale);
        if (++scale == block_.period) scale = 0;
      }
    };
    for (Index m = rows; m < kWordLanes; ++m) keep(m, Floats{}, Floats{}, Floats{}, Floats{});
    for_rows([&](Index m, Index scale) { sum_row<false>(first, m, scale, 0); });

    const float count = float(block_.columns);
    Floats shift = {}, mean = {}, variance;
    for (int pass = 1;; ++pass) {
      variance = row_totals(sums_.squares) / count;
      if constexpr (!kCentred) break;
      mean = row_totals(sums_.values) / count;
      const Ints finite = is_finite(variance);
      variance = finite ? variance - mean * mean : variance;
      const Ints again = (mean != 0) & ~(finite & (4 * mean * mean < variance));
      if (pass == kMostPasses || !any_lane(again)) break;
      shift = again ? shift + mean : shift;
      const Ints overflowed = ~is_finite(shift);
      for_rows([&](Index m, Index scale) {
        if (overflowed[m]) shift[m] = load_as<float, X>(block_.x[first + m], kWordLanes)[0];
        if (again[m]) sum_row<true>(first, m, scale, shift[m]);
      });
    }
    const Floats rounded_mean = shift + mean;
    store(moments.mean + first, rounded_mean);
    store(moments.mean_rest + first, mean - (rounded_mean - shift));
    store(moments.variance + first, variance < 0 ? Floats{} : variance);
    if constexpr (kBackward) {
      const Floats gradient_mean = kCentred ? row_totals(sums_.gradients) / count : Floats{};
      store(moments.gradient_mean + first, gradient_mean);
      store(moments.covariance + first, row_totals(sums_.products) / count - mean * gradient_mean);
    }
  }

 private:
  template <bool kShifted>
  XDNN_INLINE void sum_row(Index first, Index m, Index scale_row, float shift) {
    const Byte* x = block_.x[first + m];
    const Byte* dy = kBackward ? block_.dy[first + m] : nullptr;
    const Byte* scale = block_.scale[scale_row];
    Floats values = {}, squares = {}, gradients = {}, products = {};
    walk_([&](const auto& place) {
      Pair d = place.template load<X>(x);
      if constexpr (kShifted) d = d - Pair(shift);
      d = place.terms(d);
      values += d.folded();
      squares += (d * d).folded();
      if constexpr (kBackward) {
        const Pair g = place.terms(place.template load<Dy>(dy) * place.load(scale));
        gradients += g.folded();
        products += (g * d).folded();
      }
    });
    keep(m, values, squares, gradients, products);
  }

  XDNN_INLINE void keep(Index m, Floats values, Floats squares, Floats gradients, Floats products) {
    sums_.squares[m] = squares;
    if constexpr (kCentred) sums_.values[m] = values;
    if constexpr (kBackward) sums_.products[m] = products;
    if constexpr (kBackward && kCentred) sums_.gradients[m] = gradients;
  }

  const NormBlock& block_;
  const RowWalk walk_;
  LaneSums sums_;
};

template <DType X, DType Dy, bool kBackward, bool kCentred>
[[gnu::flatten, gnu::noinline]] void measure_rows(const NormBlock& block, Moments& moments) {
  RowMeasurer<X, Dy, kBackward, kCentred> measurer(block);
  for (Index first = 0; first < block.rows; first += kWordLanes) measurer.measure(first, moments);
}

template <DType X, DType Dy, bool kBackward>
void measure_as(const NormBlock& block, Moments& moments) {
  (block.centred ? measure_rows<X, Dy, kBackward, true>
                 : measure_rows<X, Dy, kBackward, false>)(block, moments);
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
