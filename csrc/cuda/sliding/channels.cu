// A depthwise convolution with a small square filter, or its data gradient. Each line that a thread
// reads is added at once to all the sums that need it.
#include "cuda/sliding/channels.h"

#include "cuda/shared/output.h"

namespace xdnn::cuda {
namespace {

struct Plan : ImagePass {
  Divisor32 packs;           // The threads of a part.
  int first_step, end_step;  // The others read only padding, which is much of a small image.
  bool only_bias;            // Whether that, or nothing, is the whole epilogue.
  InlineEpilogue output;
};

template <class Shape, bool kEnlarges, class Norm>
struct SlidingChannels : Plan {
  using T = typename Shape::T;
  using Values = typename Shape::Values;
  using Reach = StepReach<Shape, kEnlarges>;
  static constexpr int kThreads = kSlidingBlock, kResident = Shape::kResident;
  static constexpr int kChannels = Shape::kChannels, kSteps = Shape::kSteps,
                       kWeights = Shape::kTaps * Shape::kTaps;
  static constexpr int kIn = Reach::kIn, kOut = Reach::kOut, kRead = Reach::kRead,
                       kWidth = Reach::kWidth;
  // Only a step that reads little and is short waits for memory. For others it would add traffic.
  static constexpr bool kAnnounces = kEnlarges || (kIn == 1 && Shape::kTaps == 3);
  static constexpr bool kHasSteps = std::is_same_v<Norm, NoNorm>;
  using Sums = Values[kOut * kWidth];

  Norm norm;

  // Where a thread's next sums go.
  struct Target {
    int image, line, left, channel;
    unsigned inside;
    T* next;
    Values bias;
  };

  XDNN_DEVICE Target target(const Part& part, int channel) const {
    const int line = part.begin * kOut - down.shift, left = part.left * kOut - across.shift;
    const Index pixel = first_row(part.image) + (line * across.result_size + left);
    return {part.image,
            line,
            left,
            channel,
            inside_bits<kWidth>(left, across.result_size),
            reinterpret_cast<T*>(output.result) + pixel * output.columns + channel,
            kHasSteps && only_bias && output.step_count
                ? output.steps[0].operand.at<T, kChannels>(channel)
                : repeated<kChannels>(-0.f)};
  }

  XDNN_DEVICE void finish(Sums& sums, Target& to) const {
    if (!kHasSteps || only_bias) {
#pragma unroll
      for (int h = 0; h < kOut; ++h) {
        const bool real = kOut == 1 || unsigned(to.line + h) < down.result_size;
        const unsigned mask = pinned(real ? int(to.inside) : 0);
        T* const first = along(to.next, across.result_size * output.columns, h);
#pragma unroll
        for (int w = 0; w < kWidth; ++w) {
          Values v = sums[h * kWidth + w];
          if (kHasSteps) add_product(v, to.bias, repeated<kChannels>(1));
          write_if(mask & 1 << w, along(first, output.columns, w), v);
        }
      }
    } else {
      const int left = pinned(to.left);
      output.finish<T, 1>(sums, first_row(pinned(to.image)), pinned(to.channel),
                          [&](int i) { return row(to.line + i / kWidth, left + i % kWidth); });
    }
    to.line += kOut, to.next += kOut * across.result_size * output.columns;
  }

  // The sums at `open[i]` have had i + 1 steps. This moves each on by one place, the last to
  // `done`, and adds the products on the way, so that the move costs nothing.
  template <bool kAdds>
  XDNN_DEVICE static void advance(Sums (&open)[kSteps - 1], Sums& done, const Values* values,
                                  const Values* taps) {
#pragma unroll
    for (int age = kSteps - 1; age >= 0; --age) {
#pragma unroll
      for (int i = 0; i < kOut * kWidth; ++i) {
        Values sum = age ? open[age - 1][i] : Values{};
#pragma unroll
        for (int j = 0; j < kIn * kRead; ++j) {
          const int tap = Reach::tap(age * kIn + j / kRead, j % kRead, i / kWidth, i % kWidth);
          if (kAdds && tap >= 0) add_product(sum, values[j], taps[tap]);
        }
        (age == kSteps - 1 ? done : open[age])[i] = sum;
      }
    }
  }

  XDNN_DEVICE void operator()(Item item) const {
    int index = int(item.group()) * kThreads + item.thread();
    const int channel = packs.take(index) * kChannels;
    if (index >= parts.count) return;
    const Part part = parts.at<Shape>(index);
    const int first_done = part.begin + kSteps - 1, end = part.end + kSteps - 1;
    const int end_line = min(end * kIn - down.padding, source.height);
    int step = max(part.begin, first_step);
    LineReader<Shape, kRead, kIn> reader(source, part.image, step * kIn - down.padding,
                                         part.left * kIn - across.padding, channel);
    reader.fetch(end_line);
    if (kAnnounces) reader.announce(0, end_line);
    Values taps[kWeights];
    const T* const first_weight = reinterpret_cast<const T*>(weights) + (first_tap + channel);
#pragma unroll
    for (int t = 0; t < kWeights; ++t)
      taps[t] = read_channels<kChannels>(along(first_weight, tap_step, t));
    Target to = target(part, channel);
    const auto own_norm = norm.of_channels(channel);

    Sums open[kSteps - 1] = {}, done;
#pragma unroll 1
    for (const int last = min(end, end_step); step < last; ++step) {
      own_norm.apply(reader);
      Values values[kIn * kRead];
#pragma unroll
      for (int i = 0; i < kIn * kRead; ++i) values[i] = reader.values(i / kRead, i % kRead);
      if (kAnnounces) reader.announce(1, end_line);
      reader.template fetch<(kIn > 1)>(end_line);
      advance<true>(open, done, values, taps);
      if (step >= first_done) finish(done, to);
    }
#pragma unroll 1
    for (; step < end; ++step) {
      advance<false>(open, done, nullptr, nullptr);
      if (step >= first_done) finish(done, to);
    }
  }
};

template <class Shape, bool kEnlarges, class Norm = NoNorm>
Launch plan_for(const Convolution& problem, Norm norm = {}) {
  using Kernel = SlidingChannels<Shape, kEnlarges, Norm>;
  Plan plan = {ImagePass(problem), problem.groups / Shape::kChannels};
  plan.first_step = int(floor_div(plan.down.padding, Kernel::kIn));
  plan.end_step = int(floor_div(plan.source.height - 1 + plan.down.padding, Kernel::kIn) + 1);
  // No line may be finished before the first step.
  if (plan.first_step >= Shape::kSteps ||
      !plan.cut<Shape, kEnlarges>(problem, Shape::kSteps + 1, plan.packs.value))
    return {};
  return [=, &problem](Stream& stream) mutable {
    with_output(problem, stream, [&](const InlineEpilogue& output) {
      plan.output = output;
      plan.only_bias = output.result && !output.sums && output.step_count <= 1 &&
                       (output.step_count == 0 || output.steps[0].op == Op::kAdd);
      stream.launch(Kernel{plan, norm},
                    ceil_div(plan.parts.count * plan.packs.value, kSlidingBlock));
    });
  };
}

}  // namespace

Launch plan_sliding_channels(const Convolution& problem) {
  return with_channel_shape(problem, [&]<class Shape>(Shape) {
    if constexpr (Shape::kStride > 1) {
      // With so few taps, a short strip costs little, and leaves registers for more threads.
      using Short = SlidingShape<typename Shape::T, 3, 2, Shape::kChannels, 2, 5>;
      if (problem.pass == Pass::kData)
        return plan_for<std::conditional_t<Shape::kTaps == 3, Short, Shape>, true>(problem);
    }
    return plan_for<Shape, false>(problem);
  });
}

Launch plan_normalized_channels(const NormalizedConvolution& problem) {
  if (problem.result.type != problem.lhs.type) return {};
  return with_shape_and_norm(problem, [&]<class Shape>(Shape, auto norm) {
    return plan_for<Shape, false>(problem, norm);
  });
}

}  // namespace xdnn::cuda
