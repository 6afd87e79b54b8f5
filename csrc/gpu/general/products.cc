#include "gpu/general/products.h"

#include <algorithm>

#include "common/phases.h"

namespace xdnn::gpu {
namespace {

Place scaled(const Place& step, Index count) {
  Place place = {};
  place.advance(step, count);
  return place;
}

// Along one spatial axis, output o and tap t read position `start + o * step + t * tap_step` of the
// source. `copies` neighbouring outputs read the same positions, with neighbouring weights.
struct Phase {
  Index outputs, taps, copies;
  Index start, step, tap_step;
  Index result_start, result_step;
  Index weight_start, weight_step;

  bool leaves(Index size) const {
    return start < 0 || start + (outputs - 1) * step + (taps - 1) * tap_step >= size;
  }
};

Phase forward_phase(const SpatialAxis& a) {
  return {a.output, a.kernel, 1, -a.padding, a.stride, a.dilation, 0, 1, 0, 1};
}

// Neighbouring stride phases that read the same positions are merged into one, with several
// `copies`.
std::vector<Phase> data_phases(const SpatialAxis& a) {
  const StridePhases all(a);
  std::vector<StridePhase> by_remainder(smaller(a.stride, a.input));
  for (Index index = 0; index < all.count_with_taps(); ++index) {
    const StridePhase phase = all.with_taps(index);
    if (phase.remainder < a.input) by_remainder[phase.remainder] = phase;
  }
  std::vector<Phase> phases;
  for (Index remainder = 0; remainder < Index(by_remainder.size()); ++remainder) {
    const StridePhase& phase = by_remainder[remainder];
    const Index outputs = all.outputs(remainder);
    const Index taps = phase.taps, start = phase.start, last = phase.last_tap;
    Phase* before = phases.empty() ? nullptr : &phases.back();
    if (before && before->outputs == outputs && before->taps == taps && before->start == start &&
        (taps == 0 || before->weight_start + before->copies == last)) {
      ++before->copies;
    } else {
      phases.push_back({outputs, taps, 1, start, 1, all.source_step(), remainder, a.stride,
                        larger(last, 0), -all.tap_period()});
    }
  }
  return phases;
}

// The `Place` of a move by one along an axis of x, y or w. The pass decides which of them is lhs,
// rhs and the result.
class AxisStrides {
 public:
  explicit AxisStrides(const Convolution& problem) : problem_(problem) {}

  // Axes count from the end, where 0 is the channels; `rank()` of them follow the outer ones.
  int rank() const { return problem_.result.rank() - problem_.outer_rank; }
  Place x(int axis) const { return is(Pass::kData) ? result(axis) : lhs(axis); }
  Place w(int axis) const { return is(Pass::kWeights) ? result(axis) : rhs(axis); }
  Place y(int axis) const {
    return is(Pass::kForward) ? result(axis) : is(Pass::kData) ? lhs(axis) : rhs(axis);
  }

 private:
  bool is(Pass pass) const { return problem_.pass == pass; }
  Index stride(const Array& array, int axis) const {
    return array.stride(problem_.result.rank() - 1 - axis);
  }
  Place lhs(int axis) const {
    return {stride(problem_.lhs, axis), 0, stride(problem_.lhs.zero_point, axis), 0, 0, {}};
  }
  Place rhs(int axis) const {
    return {0, stride(problem_.rhs, axis), 0, stride(problem_.rhs.zero_point, axis), 0, {}};
  }
  Place result(int axis) const { return {0, 0, 0, 0, stride(problem_.result, axis), {}}; }

  const Convolution& problem_;
};

Place sum(Place a, const Place& b) { return a.advance(b), a; }

Product convolution_product(const Convolution& problem,
                            const Phase* const (&phases)[kSpatialAxes]) {
  const AxisStrides strides(problem);
  const bool data = problem.pass == Pass::kData, weights = problem.pass == Pass::kWeights;
  Product product;
  Axes& pixels = weights ? product.depth : product.rows;
  Axes& taps = weights ? product.rows : product.depth;
  append(data ? product.columns : taps, {problem.channels, sum(strides.x(0), strides.w(1))});
  append(data ? taps : product.columns, {problem.features, sum(strides.y(0), strides.w(0))});

  for (int axis = 1; axis <= strides.rank() - 2; ++axis) {
    const int spatial = kSpatialAxes - axis;
    const Phase& phase = *phases[spatial];
    const Index size = data ? problem.axes[spatial].output : problem.axes[spatial].input;
    Place source = data ? strides.y(axis) : strides.x(axis);
    const Place target = data ? strides.x(axis) : strides.y(axis), weight = strides.w(axis + 1);
    if (phase.leaves(size)) {
      source.position[axis - 1] = 1;
      product.limits[axis - 1] = size;
    }
    append(pixels,
           {phase.outputs, sum(scaled(source, phase.step), scaled(target, phase.result_step))});
    append(taps,
           {phase.taps, sum(scaled(source, phase.tap_step), scaled(weight, phase.weight_step))});
    append(product.columns, {phase.copies, sum(target, weight)});
    product.origin.advance(source, phase.start);
    product.origin.advance(target, phase.result_start);
    product.origin.advance(weight, phase.weight_start);
  }
  const int images = strides.rank() - 1;
  append(pixels, {problem.batch, sum(strides.x(images), strides.y(images))});

  append(product.batch,
         {problem.groups, sum(scaled(strides.x(0), problem.channels),
                              scaled(sum(strides.y(0), strides.w(0)), problem.features))});
  for (int axis = strides.rank(); axis < problem.result.rank(); ++axis) {
    append(product.batch, {problem.result.shape[problem.result.rank() - 1 - axis],
                           sum(sum(strides.x(axis), strides.y(axis)), strides.w(axis))});
  }
  return product;
}

}  // namespace

int Axis::padded_axis() const {
  for (int i = 0; i < kSpatialAxes; ++i) {
    if (step.position[i] != 0) return i;
  }
  return -1;
}

Index count(const Axes& axes) {
  Index total = 1;
  for (const Axis& axis : axes) total *= axis.size;
  return total;
}

void append(Axes& axes, const Axis& outer) {
  if (outer.size == 1) return;
  if (!axes.empty() && scaled(axes.back().step, axes.back().size) == outer.step)
    axes.back().size *= outer.size;
  else
    axes.push_back(outer);
}

Products as_products(const Convolution& problem) {
  std::vector<Phase> phases[kSpatialAxes];
  for (int i = 0; i < kSpatialAxes; ++i) {
    const SpatialAxis& axis = problem.axes[i];
    phases[i] = problem.pass == Pass::kData ? data_phases(axis) : std::vector{forward_phase(axis)};
  }
  Products products = {&problem.lhs, &problem.rhs, {}};
  for (const Phase& first : phases[0]) {
    for (const Phase& second : phases[1]) {
      for (const Phase& third : phases[2])
        products.list.push_back(convolution_product(problem, {&first, &second, &third}));
    }
  }
  return products;
}

Products as_products(const Matmul& problem) {
  constexpr int kAbsent = MatmulAxis::kAbsent;
  const auto last = std::find_if(problem.axes.rbegin(), problem.axes.rend(), [](const auto& axis) {
    return axis.result != kAbsent && axis.size != 1;
  });
  const bool swap = last != problem.axes.rend() && last->rhs == kAbsent;
  Products products = {&problem.lhs, &problem.rhs, {}};
  if (swap) std::swap(products.lhs, products.rhs);

  const auto stride = [](const Array* array, int axis) {
    return axis == kAbsent ? 0 : array->stride(axis);
  };
  Product& product = products.list.emplace_back();
  for (auto axis = problem.axes.rbegin(); axis != problem.axes.rend(); ++axis) {
    const int lhs = swap ? axis->rhs : axis->lhs, rhs = swap ? axis->lhs : axis->rhs;
    append(axis->result == kAbsent ? product.depth
           : lhs == kAbsent        ? product.columns
           : rhs == kAbsent        ? product.rows
                                   : product.batch,
           {axis->size,
            {stride(products.lhs, lhs),
             stride(products.rhs, rhs),
             stride(&products.lhs->zero_point, lhs),
             stride(&products.rhs->zero_point, rhs),
             stride(&problem.result, axis->result),
             {}}});
  }
  return products;
}

}  // namespace xdnn::gpu
