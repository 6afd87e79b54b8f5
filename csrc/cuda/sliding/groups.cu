// A grouped 3x3 convolution, or its data gradient, on tensor cores. The rows of a product are one
// column from each half of the strips of the warp's parts. For groups of 32 channels a lane reads
// eight, which are the operands of two products, and a warp has half of a group's results.
#include "cuda/sliding/groups.h"

#include "cuda/shared/direct.h"
#include "cuda/shared/output.h"

namespace xdnn::cuda {
namespace {

struct Plan : ImagePass {
  Divisor32 warps;  // Across the channels.
  int group;        // Its channels.
  InlineEpilogue output;
  Direct direct;
};

template <class Shape, bool kEnlarges>
struct SlidingGroups : Plan {
  using T = typename Shape::T;
  using Reach = StepReach<Shape, kEnlarges>;
  static constexpr int kThreads = kSlidingBlock, kResident = Shape::kResident;
  static constexpr int kIn = Reach::kIn, kOut = Reach::kOut, kRead = Reach::kRead,
                       kWidth = Reach::kWidth, kWeights = Shape::kTaps * Shape::kTaps;
  static constexpr int kLines = kEnlarges ? Shape::kSteps : Shape::kTaps;
  // How far the second half of a strip lies from the first, in the source and in the result.
  static constexpr int kSourceHalf = Shape::kStrip / 2 * kIn, kHalf = kWidth / 2;
  static constexpr int kProducts = Shape::kChannels / 4;  // For each tap.
  using Word = typename LineReader<Shape, kRead>::Word;
  using Source = Window<kLines, kRead, Word>;
  using Taps = uint4[kWeights];
  using Sums = Float4[kOut * kWidth];

  XDNN_DEVICE static uint2 operand(uint2 word, int) { return word; }
  XDNN_DEVICE static uint2 operand(uint4 word, int product) {
    return product ? uint2{word.z, word.w} : uint2{word.x, word.y};
  }

  // For the four channels of the source from `term` on. Those between different groups are zero.
  XDNN_DEVICE void read_weights(Taps& taps, int term, int first_channel, int lane) const {
    const int pitch = source.channels;
    unsigned halves[2][4][kWeights] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int result = first_channel + channel_in_words(lane / 4, i / 4), own = term + i % 4;
      const bool real = (result ^ term) < group && term < pitch;
      const int offset = direct.forward ? (own & (group - 1)) * pitch + result
                                        : (result & (group - 1)) * pitch + own;
      const T* const first = reinterpret_cast<const T*>(weights) + (first_tap + offset);
#pragma unroll
      for (int t = 0; t < kWeights; ++t)
        load_if<2>(real, halves[i / 4][i % 4][t], along(first, tap_step, t));
    }
#pragma unroll
    for (int t = 0; t < kWeights; ++t) {
      const auto word = [&](int n, int i) {
        return __byte_perm(halves[n][i][t], halves[n][i + 1][t], 0x5410);
      };
      taps[t] = {word(0, 0), word(0, 2), word(1, 0), word(1, 2)};
    }
  }

  XDNN_DEVICE static void convolve(Sums& sums, const Source& window,
                                   const Taps (&taps)[kProducts]) {
    Float4 products[kOut * kHalf][2] = {};
#pragma unroll
    for (int h = 0; h < kLines; ++h) {
#pragma unroll
      for (int j = 0; j < (kRead - kSourceHalf) * kProducts; ++j) {
        const int w = j / kProducts, product = j % kProducts;
        const uint2 first = operand(window.at[h][w], product),
                    second = operand(window.at[h][w + kSourceHalf], product);
#pragma unroll
        for (int i = 0; i < kOut * kHalf; ++i) {
          const int tap = Reach::tap(h, w, i / kHalf, i % kHalf);
          if (tap >= 0)
            multiply<T>(products[i], {first.x, second.x, first.y, second.y}, taps[product][tap]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kOut * kWidth; ++i) {
      const auto& [low, high] = products[i / kWidth * kHalf + i % kHalf];
      const int half = i % kWidth / kHalf * 2;
      sums[i] = {low[half], low[half + 1], high[half], high[half + 1]};
    }
  }

  // A bit for each result that is rightly NaN, because the lane's first channel has one in its
  // window. That spares an input full of NaN the repair.
  XDNN_DEVICE static unsigned sure_nans(const Source& window) {
    unsigned bits = 0;
#pragma unroll
    for (int j = 0; j < kLines * kRead; ++j) {
      unsigned reached = 0;
#pragma unroll
      for (int i = 0; i < kOut * kWidth; ++i)
        reached |= (Reach::tap(j / kRead, j % kRead, i / kWidth, i % kWidth) >= 0) << i;
      if (isnan(widen_pair<T>(window.at[j / kRead][j % kRead].x).x)) bits |= reached;
    }
    return bits;
  }

  XDNN_DEVICE void operator()(Item item) const {
    int index = (int(item.group()) * kThreads + item.thread()) / kWarp;
    const int lane = item.thread() % kWarp, first_channel = warps.take(index) * kFragment;
    if (index * kWarpParts >= parts.count) return;
    index = index * kWarpParts + lane / 4;
    const int channel = first_channel + lane % 4 * 4;
    const int term = (first_channel & -(kProducts * kFragment)) + lane % 4 * Shape::kChannels;
    const Part part = parts.at<Shape>(index);
    const int steps = index < parts.count && channel < source.channels ? part.end - part.begin : 0;
    const int top = part.begin * kIn - down.padding, left = part.left * kIn - across.padding;
    const int end_line = steps ? max(min(top + (steps - 1) * kIn + kLines, source.height), 0) : 0;
    LineReader<Shape, kRead, kLines - kIn> first(source, part.image, top, left, term);
    LineReader<Shape, kRead, kIn> reader(source, part.image, top + kLines - kIn, left, term);
    first.fetch(end_line), reader.fetch(end_line);
    Taps taps[kProducts];
#pragma unroll
    for (int i = 0; i < kProducts; ++i) read_weights(taps[i], term + 4 * i, first_channel, lane);
    const auto as_it_is = [](Word word) { return word; };
    Source window = {};
    window.push(first, as_it_is);
#pragma unroll 1
    for (int step = 0; step < parts.band; ++step) {
      window.push(reader, as_it_is);
      reader.fetch(end_line);
      Sums sums;
      convolve(sums, window, taps);
      if (step < steps) {
        const int line = (part.begin + step) * kOut - down.shift;
        const int column = pinned(part.left) * kOut - across.shift;
        const auto place = [&](int i) { return row(line + i / kWidth, column + i % kWidth); };
        const Index corner = first_row(pinned(part.image));
        if (kProducts == 1 && group < kFragment && !are_finite(sums)) {
          const unsigned sure = sure_nans(window);
          if (sure != (1u << kOut * kWidth) - 1)
            direct.repair<1>(sums, corner, channel,
                             [&](int i) { return sure >> i & 1 ? -1 : place(i); });
        }
        output.finish<T, 1>(sums, corner, channel, place);
      }
      __syncwarp();
    }
  }
};

template <class Shape, bool kEnlarges>
Launch plan_for(const Convolution& problem) {
  Plan plan = {ImagePass(problem), ceil_div(problem.groups * problem.channels, kFragment),
               int(problem.channels)};
  if (!plan.cut<Shape, kEnlarges>(problem, 4, plan.warps.value * (kWarp / kWarpParts))) return {};
  plan.direct = Direct(problem);
  return [=, &problem](Stream& stream) mutable {
    with_output(problem, stream, [&](const InlineEpilogue& output) {
      plan.output = output;
      const Index warps = ceil_div(plan.parts.count, kWarpParts) * plan.warps.value;
      stream.launch(SlidingGroups<Shape, kEnlarges>{plan}, ceil_div(warps, kSlidingBlock / kWarp));
    });
  };
}

}  // namespace

Launch plan_sliding_groups(const Convolution& problem) {
  return with_group_shape(problem, [&]<class Shape>(Shape) {
    if (problem.channels > kFragment)
      return plan_for<SlidingShape<typename Shape::T, 3, 1, 8, 4, 2>, false>(problem);
    return problem.pass == Pass::kData ? plan_for<Shape, (Shape::kStride > 1)>(problem)
                                       : plan_for<Shape, false>(problem);
  });
}

}  // namespace xdnn::cuda
