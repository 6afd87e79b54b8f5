// The weight gradient of a grouped 3x3 convolution, on tensor cores. The rows of a product are the
// warp's channels, its columns are their features, and its sum runs over two columns of each of the
// warp's parts. The warps of a block have the same channels and features, and different parts. A
// group of 32 has two slabs of each, and so four such pairs.
#include "cuda/sliding/groups.h"

namespace xdnn::cuda {
namespace {

constexpr int kWarps = kSlidingBlock / kWarp, kBlockParts = kWarps * kWarpParts;

struct Plan : WeightPass {
  Divisor32 slabs;
  int group;  // Its channels.
};

template <class Shape>
struct SlidingGroupsGradient : Plan {
  using T = typename Shape::T;
  static constexpr int kThreads = kSlidingBlock, kResident = Shape::kResident;
  static constexpr int kTaps = Shape::kTaps, kStride = Shape::kStride, kStrip = Shape::kStrip;
  static constexpr int kRead = StepReach<Shape, false>::kRead, kWeights = kTaps * kTaps;
  static constexpr int kQuads = 2 * kWeights;  // Of each lane: two channels by four features.
  using Sums = Float4[kWeights][2];

  XDNN_DEVICE void accumulate(Sums& totals, int index, int channel, int feature) const {
    const Part part = parts.at<Shape>(index);
    const bool works = index < parts.count && channel < x.channels;
    const int top = part.begin * kStride - top_padding, left = part.left * kStride - left_padding;
    const int reach = (part.end - 1) * kStride - top_padding + kTaps;
    const int x_end = works ? max(min(reach, x.height), 0) : 0, y_end = works ? part.end : 0;
    LineReader<Shape, kRead, kTaps - kStride> first(x, part.image, top, left, channel);
    LineReader<Shape, kRead, kStride> xs(x, part.image, top + kTaps - kStride, left, channel);
    LineReader<Shape, kStrip> ys(y, part.image, part.begin, part.left, feature);
    first.fetch(x_end), xs.fetch(x_end), ys.fetch(y_end);
    const auto by_channel = [](uint2 v) { return uint2{transposed(v.x), transposed(v.y)}; };
    Window<kTaps, kRead> window = {};
    Window<1, kStrip> slopes = {};
    window.push(first, by_channel);
#pragma unroll 1
    for (int step = 0; step < parts.band; ++step) {
      window.push(xs, by_channel), slopes.push(ys, by_channel);
      xs.fetch(x_end), ys.fetch(y_end);
#pragma unroll
      for (int i = 0; i < kStrip / 2 * kWeights; ++i) {
        const int j = i / kWeights * 2, t = i % kWeights;
        const uint2* const a = &window.at[t / kTaps][j * kStride + t % kTaps];
        const uint2* const b = &slopes.at[0][j];
        multiply<T>(totals[t], {a[0].x, a[0].y, a[kStride].x, a[kStride].y},
                    {b[0].x, b[1].x, b[0].y, b[1].y});
      }
    }
  }

  XDNN_DEVICE void repair(float& sum, int first_part, int tap, int channel, int feature) const {
    if (is_finite(sum)) return;
    float exact = 0;
#pragma unroll 1
    for (int i = 0; !isnan(exact); ++i) {
      const int index = first_part + i / kWarpParts * shares * kBlockParts + i % kWarpParts;
      if (index >= parts.count) break;
      exact += exact_sum<Shape>(parts.at<Shape>(index), tap, channel, feature);
    }
    sum = exact;
  }

  XDNN_DEVICE void operator()(Item item) const {
    int share = int(item.group());
    const int slab = slabs.take(share), is_wide = group > kFragment;
    const int first_feature = (slab >> is_wide) * kFragment,
              first_channel = first_feature ^ (slab & is_wide) * kFragment;
    const int warp = item.thread() / kWarp, lane = item.thread() % kWarp;
    const int first_part = share * kBlockParts + warp * kWarpParts,
              feature = first_feature + lane % 4 * 4;
    Sums totals = {};
#pragma unroll 1
    for (int index = first_part; index < parts.count; index += shares * kBlockParts)
      accumulate(totals, index + lane / 4, first_channel + lane % 4 * 4, feature);

    const auto channel = [&](int quad) {
      return first_channel + channel_in_words(lane / 4, quad % 2);
    };
    // The other lanes have products of different groups.
    const bool real = (channel(0) ^ feature) < group && feature < x.channels;
    Float4* const exchange = item.local<Float4>() + item.thread();
    Float4 quads[kQuads];
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const auto& [low, high] = totals[i / 2];
      const int half = i % 2 * 2;
      exchange[i * kThreads] = quads[i] = {low[half], low[half + 1], high[half], high[half + 1]};
    }
    if (real && !are_finite(quads)) {
#pragma unroll 1
      for (int i = 0; i < 4 * kQuads; ++i)
        repair(exchange[i / 4 * kThreads][i % 4], first_part, i / 8, channel(i / 4),
               feature + i % 4);
    }
    item.barrier();
    for (int i = warp; i < kQuads && real; i += kWarps) {
      Float4 sum = {};
#pragma unroll
      for (int other = 0; other < kWarps; ++other)
        add_product(sum, exchange[i * kThreads + (other - warp) * kWarp], repeated<4>(1));
      const Index line = (Index{share} * kWeights + i / 2) * group + (channel(i) & (group - 1));
      write_quad(sums + line * x.channels + feature, sum);
    }
  }
};

template <class Shape>
Launch plan_for(const Convolution& problem) {
  const Index slabs = ceil_div(problem.groups * problem.channels, kFragment);
  Plan plan = {WeightPass(problem), slabs * ceil_div(problem.channels, kFragment),
               int(problem.channels)};
  plan.parts.last = plan.y.height;
  const double threads = double(plan.slabs.value) * (kWarp / kWarpParts);
  if (!plan.parts.cut<Shape>(problem.batch, plan.y.width, 4, threads)) return {};
  using Kernel = SlidingGroupsGradient<Shape>;
  return in_shares(problem, Kernel{plan}, kBlockParts,
                   Kernel::kQuads * kSlidingBlock * sizeof(Float4));
}

}  // namespace

Launch plan_sliding_groups_gradient(const Convolution& problem) {
  return with_group_shape(problem, [&]<class Shape>(Shape) { return plan_for<Shape>(problem); });
}

}  // namespace xdnn::cuda
