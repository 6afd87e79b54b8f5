#include "cpu/convolution/sliding/lines.h"

#include <algorithm>
#include <cstring>

#include "cpu/kernels/contracts/depthwise.h"

#include "cpu/gemm/packed_weights.h"

namespace xdnn::cpu::sliding {
namespace {

constexpr Index kLanes = kMaxVectorBytes / 4, kMostBoxTiles = 256;

}  // namespace

Axis::Axis(const Convolution& problem, int axis) {
  for (Index remainder = 0; remainder < phase_count(problem, axis); ++remainder)
    phases.push_back(make_phase_axis(problem, axis, remainder));
}

Interval Axis::outputs(const PhaseAxis& phase, Interval results) {
  return inside(phase.result_start - results.first, phase.result_step, phase.outputs,
                results.size());
}

Interval Axis::reach(Interval results) const {
  Interval all = {0, 0};
  for (const PhaseAxis& phase : phases) {
    const Interval some = outputs(phase, results);
    if (some.size() == 0 || phase.taps == 0) continue;
    const Interval read = {phase.position(some.first),
                           phase.position(some.end - 1, phase.taps - 1) + 1};
    all = all.size() ? Interval{smaller(all.first, read.first), larger(all.end, read.end)} : read;
  }
  return all;
}

Interval Axis::without_padding(Interval positions) const {
  const Interval real = inside(positions.first, 1, positions.size(), phases[0].source_size);
  return {positions.first + real.first, positions.first + real.end};
}

Plan::Plan(const Convolution& problem, const Isa& isa)
    : tuning(*isa.tuning),
      lanes(isa.routines->vector_bytes / 4),
      height(problem, 1),
      width(problem, 2),
      channels(problem.groups),
      // In training, a layer has no steps, or keeps a value from before them.
      warm(problem.pass == Pass::kForward && !problem.steps.empty() && !problem.accumulator.data &&
           is_warm(problem, tuning)),
      block(even_piece(channels, warm ? tuning.sliding_warm_channels : tuning.sliding_max_channels,
                       kLanes)) {
  const PhaseAxis &y = height.phases[0], &x = width.phases[0];
  const Index pixel_values = (y.weight_size + y.step) * x.step * block;
  box_pixels = even_piece(x.result_size, tuning.sliding_values / pixel_values, 14 * x.result_step);
  box_rows = even_piece(y.result_size, tuning.sliding_box_rows);
  // Each tile of a box adds to the sums of a weight gradient, so it may not have too many.
  box_pixels = even_piece(box_pixels, kMostBoxTiles / box_rows * 7, 14 * x.result_step);
}

bool Plan::takes_in_place(DType type) const {
  return (type == DType::kF32 || type == DType::kBF16) && channels % lanes == 0;
}

Index Plan::boxes_in_image() const {
  return ceil_div(height.phases[0].result_size, box_rows) *
         ceil_div(width.phases[0].result_size, box_pixels);
}

Box Plan::box(Index index, Index block_index) const {
  Digits digits(index), block_digits(block_index);
  // Even shares, since a small image has only one or two boxes for each thread.
  const Index all_rows = height.phases[0].result_size, down = ceil_div(all_rows, box_rows);
  const Interval rows = share({0, all_rows}, digits.take(down), down);
  const Interval pixels = take_block(digits, width.phases[0].result_size, box_pixels);
  return {digits.rest(), rows, pixels, take_block(block_digits, channels, block)};
}

void Plan::narrow(Index wanted) {
  const Index widest = larger(ceil_div(channels, wanted), tuning.sliding_min_channels);
  block = smaller(block, even_piece(channels, round_up(widest, kLanes), kLanes));
}

void Plan::shorten(Index wanted) {
  const Index rows = height.phases[0].result_size;
  box_rows = even_piece(rows, smaller(box_rows, ceil_div(rows, wanted)));
}

Lines::Lines(const Plan& plan, const Routines& routines, const Images& source)
    : plan_(plan),
      routines_(routines),
      source_(source),
      in_place_(plan.takes_in_place(source.type()) &&
                (source.type() == DType::kF32 || plan.width.phases[0].taps <= kMostTapsOnBf16)),
      length_((plan.box_pixels + kDepthwiseSlack) * plan.width.phases[0].step +
              plan.width.phases[0].weight_size),
      pointers_(plan.height.phases[0].weight_size * length_),
      held_(plan.height.phases[0].weight_size) {
  const Index stride = in_place_ ? 0 : spread_stride(length_ * plan.pitch());
  const Index copies = Index(held_.size()) * stride;
  Byte* data = memory_.reserve(copies + plan.pitch());
  const Index first_zero = plan.channels % plan.lanes == 0 ? copies : 0;
  std::memset(data + first_zero, 0, copies + plan.pitch() - first_zero);
  copies_ = {data, stride};
  zeros_ = data + copies;
}

void Lines::move_to(const Box& box) {
  if (std::exchange(box_, box).is_in_column_of(box)) return;
  image_ = source_.image(box.image).at(0, box.channels.first);
  positions_ = plan_.width.reach(box.pixels);
  real_positions_ = plan_.width.without_padding(positions_);
  std::ranges::fill(held_, -1);
  std::ranges::fill(pointers_, zeros_);
}

const Byte* const* Lines::at(Index row, Index position) {
  const Index slot = row % Index(held_.size()), count = real_positions_.size();
  const Byte** line = pointers_.data() + slot * length_;
  if (std::exchange(held_[slot], row) != row && count > 0) {
    const Index width = plan_.width.phases[0].source_size;
    const Matrix stored = image_.at(row * width + real_positions_.first, 0);
    Rows pixels = {const_cast<Byte*>(stored.data), stored.row_stride * size_of(stored.type)};
    if (!in_place_) {
      pixels = {copies_[slot], plan_.pitch()};
      routines_.convert(pixels, DType::kF32, stored, count, box_.channels.size());
    }
    const Byte** real = line + (real_positions_.first - positions_.first);
    for (Index i = 0; i < count; ++i) real[i] = pixels[i];
  }
  return line + (position - positions_.first);
}

void Lines::list_prefetches(const Box& current, const Box& next, PrefetchList& prefetches) const {
  Interval rows = plan_.height.without_padding(plan_.height.reach(next.rows));
  Interval pixels = real_positions_;
  if (next.is_in_column_of(current)) {
    rows.first = larger(rows.first, plan_.height.reach(current.rows).end);
  } else {
    pixels = plan_.width.without_padding(plan_.width.reach(next.pixels));
  }
  const Index width = plan_.width.phases[0].source_size;
  for (Index row = rows.first; row < rows.end && pixels.size() > 0; ++row) {
    prefetches.add({source_.image(next.image).at(row * width + pixels.first, next.channels.first),
                    pixels.size(), next.channels.size()});
  }
}

Byte* zeroed(Scratch& memory, Index bytes) {
  return static_cast<Byte*>(std::memset(memory.reserve(bytes), 0, bytes));
}

}  // namespace xdnn::cpu::sliding
