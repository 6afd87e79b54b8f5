// The weight gradient of a depthwise convolution with a small square filter.
//
// A step multiplies `kStride` lines of x by the last few lines of y. A thread keeps the sums of all
// taps through its parts. A block has a slab of the channels, and several teams of threads, which
// take different parts.
#include "cuda/sliding/channels.h"

namespace xdnn::cuda {
namespace {

struct Plan : WeightPass {
  Divisor32 lanes, slabs;  // The first counts the threads of a team.
  int teams;
};

template <class Shape, class Norm>
struct SlidingChannelsGradient : Plan {
  using Values = typename Shape::Values;
  static constexpr int kThreads = kSlidingBlock, kResident = Shape::kResident;
  static constexpr int kTaps = Shape::kTaps, kStride = Shape::kStride, kStrip = Shape::kStrip,
                       kSteps = Shape::kSteps, kChannels = Shape::kChannels;
  static constexpr int kRead = StepReach<Shape, false>::kRead, kWeights = kTaps * kTaps;

  Norm norm;

  XDNN_DEVICE void accumulate(Values (&totals)[kWeights], Part part, int channel) const {
    LineReader<Shape, kRead, kStride> xs(x, part.image, part.begin * kStride - top_padding,
                                         part.left * kStride - left_padding, channel);
    LineReader<Shape, kStrip> ys(y, part.image, part.begin, part.left, channel);
    LineReader<Shape, kStrip, kSteps - 1> earlier(y, part.image, part.begin - (kSteps - 1),
                                                  part.left, channel);
    const int x_end = min(part.end * kStride - top_padding, x.height),
              y_end = min(part.end, y.height);
    earlier.fetch(y_end), xs.fetch(x_end), ys.fetch(y_end);
    const auto own_norm = norm.of_channels(channel);
    Values slopes[kSteps * kStrip];  // The newest line first.
#pragma unroll
    for (int i = 0; i < (kSteps - 1) * kStrip; ++i)
      slopes[i] = earlier.values(kSteps - 2 - i / kStrip, i % kStrip);
#pragma unroll 1
    for (int step = part.begin; step < part.end; ++step) {
      own_norm.apply(xs);
#pragma unroll
      for (int i = kSteps * kStrip - 1; i >= 0; --i)
        slopes[i] = i < kStrip ? ys.values(0, i) : slopes[i - kStrip];
      Values values[kStride * kRead];
#pragma unroll
      for (int i = 0; i < kStride * kRead; ++i) values[i] = xs.values(i / kRead, i % kRead);
      xs.template fetch<(kStride > 1)>(x_end), ys.fetch(y_end);
#pragma unroll
      for (int j = 0; j < kStrip; ++j) {
#pragma unroll
        for (int t = 0; t < kWeights; ++t) {
          const int h = t / kTaps, w = t % kTaps;
          add_product(totals[t], values[h % kStride * kRead + j * kStride + w],
                      slopes[h / kStride * kStrip + j]);
        }
      }
    }
  }

  XDNN_DEVICE void repair(float& sum, int first_part, int tap, int channel) const {
    if (is_finite(sum)) return;
    const auto own_norm = norm.of_channels(channel / kChannels * kChannels);
    const auto of_x = [&](float value) { return own_norm(value, channel % kChannels); };
    float exact = 0;
#pragma unroll 1
    for (int index = first_part; index < parts.count && !isnan(exact); index += shares * teams) {
      Part part = parts.at<Shape>(index);
      const int age = tap / kTaps / kStride;  // Of the line of y that this tap meets.
      part.begin -= age, part.end -= age;
      exact += exact_sum<Shape>(part, tap, channel, channel, of_x);
    }
    sum = exact;
  }

  XDNN_DEVICE void operator()(Item item) const {
    int share = int(item.group()), team = item.thread();
    const int lane = lanes.take(team);
    const int channel = (slabs.take(share) * lanes.value + lane) * kChannels;
    const bool works = team < teams && channel < x.channels;
    const int first_part = works ? share * teams + team : parts.count;
    Values totals[kWeights] = {};
#pragma unroll 1
    for (int index = first_part; index < parts.count; index += shares * teams)
      accumulate(totals, parts.at<Shape>(index), channel);

    Values* const exchange = item.local<Values>() + item.thread();
    float all = 0;
#pragma unroll
    for (int i = 0; i < kWeights * kChannels; ++i) all += totals[i / kChannels][i % kChannels];
#pragma unroll
    for (int t = 0; t < kWeights; ++t) exchange[t * kThreads] = totals[t];
#pragma unroll 1
    for (int i = 0; i < kWeights * kChannels && !is_finite(all); ++i) {
      const int t = i / kChannels, c = i % kChannels;
      repair(exchange[t * kThreads][c], first_part, t, channel + c);
    }
    item.barrier();
    for (int t = team; t < kWeights && works; t += teams) {
      Values sum = {};
#pragma unroll 4
      for (int other = -team; other < teams - team; ++other)
        add_product(sum, exchange[t * kThreads + other * lanes.value], repeated<kChannels>(1));
      write_channels(sums + (Index{share} * kWeights + t) * x.channels + channel, sum);
    }
  }
};

// The threads of a team, each of which reads `bytes` of a pixel. Few threads should be idle, and a
// team should read long runs of whole sectors.
Index team_size(Index packs, Index bytes) {
  Index best = 0;
  double least = INFINITY;
  for (Index limit = 2 * kWarp; limit * bytes >= kSectorBytes; limit /= 2) {
    const Index lanes = smaller(packs, even_piece(packs, limit, kSectorBytes / bytes));
    const double cost = double(ceil_div(packs, lanes)) / double(kSlidingBlock / lanes) *
                        (1 + 8.0 / double(smaller(lanes, kWarp) * bytes));
    if (cost <= least) least = cost, best = lanes;
  }
  return best;
}

template <class Shape, class Norm = NoNorm>
Launch plan_for(const Convolution& problem, Norm norm = {}) {
  // On images that fill their tiles, the tensor cores are faster at so many taps.
  if (Shape::kTaps == 7 && plan_toeplitz_gradient(problem)) return {};
  const SpatialAxis& down = problem.axes[1];
  const Index packs = problem.groups / Shape::kChannels;
  const Index lanes = team_size(packs, Shape::kBytes);
  Plan plan = {WeightPass(problem), lanes, ceil_div(packs, lanes), int(kSlidingBlock / lanes)};
  // The steps that meet both arrays.
  plan.parts.first = int(larger(floor_div(down.padding, down.stride), 0));
  plan.parts.last = int(smaller(down.output + Shape::kSteps - 1,
                                floor_div(down.input - 1 + down.padding, down.stride) + 1));
  const double threads = double(plan.slabs.value) * kSlidingBlock / plan.teams;
  if (!plan.parts.cut<Shape>(problem.batch, plan.y.width, 3, threads)) return {};
  using Kernel = SlidingChannelsGradient<Shape, Norm>;
  return in_shares(problem, Kernel{plan, norm}, plan.teams,
                   Kernel::kWeights * kSlidingBlock * sizeof(typename Shape::Values));
}

}  // namespace

Launch plan_sliding_channels_gradient(const Convolution& problem) {
  return with_channel_shape(problem, [&]<class Shape>(Shape) { return plan_for<Shape>(problem); });
}

Launch plan_normalized_channels_gradient(const NormalizedConvolution& problem) {
  return with_shape_and_norm(
      problem, [&]<class Shape>(Shape, auto norm) { return plan_for<Shape>(problem, norm); });
}

}  // namespace xdnn::cuda
