// Batch norm and group norm, in one kernel for each direction. `slabs.h` describes its two walks
// over x. Between them, thread c of each block concludes channel c of its slab.
#include "cuda/kernels.h"
#include "cuda/norm/activations.h"
#include "cuda/norm/norms.h"
#include "cuda/norm/slabs.h"
#include "gpu/norm/channel_formulas.h"

namespace xdnn::cuda {
namespace norm {
namespace {

XDNN_DEVICE float median(float a, float b, float c) {
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// The channel that a thread concludes. A thread past the slab's end repeats its first channel.
struct Channel {
  int in_slab, in_group;
  int column;
  Index index, group, parameter;
  bool writes;  // One block of each slab writes the small results.
};

// What both directions have.
struct Inputs {
  static constexpr int kThreads = kBlockThreads;
  Slabs plan;
  const uint4 *x, *residual;
  uint4* result;
  const float *scale, *bias;
  int channels, group_size, parameter_stride;
  Divisor64 by_group_size;
  float epsilon, epsilon_outside;
  NormActivation activation;
  StatisticsArrays statistics;

  XDNN_DEVICE float group_values() const { return float(plan.rows) * float(group_size); }

  XDNN_DEVICE Channel channel_of(Item item, const auto& walk) const {
    const bool exists = item.thread() < walk.channels;
    const int in_slab = exists ? item.thread() : 0, column = walk.first_channel + in_slab;
    const Index index = walk.example * channels + column;
    Index group = index;
    const int in_group = by_group_size.take(group);
    return {in_slab,
            in_group,
            column,
            index,
            group,
            walk.example * parameter_stride + column,
            exists && walk.part == 0};
  }

  // Adds up the entries of a table that belong to a channel's group.
  XDNN_DEVICE float2 over_group(const float2* table, const Channel& channel) const {
    if (group_size == 1) return table[channel.in_slab];
    const float2* const own = table + channel.in_slab - channel.in_group;
    LongSum first, second;
    for (int i = 0; i < group_size; ++i) first.add(own[i].x), second.add(own[i].y);
    return {first.value(), second.value()};
  }
};

// It sums `x - origin` and its square, which cancel little if the origin is near the mean. All
// blocks find the same origin, so their sums simply add up.
template <class T>
struct Forward : Inputs {
  static constexpr int kColumns = kPerVector<T>, kSample = 9;

  // Values of a channel's group. They are spaced irrationally, so as to follow no image's shape.
  XDNN_DEVICE void draw(const Channel& channel, int example, T (&sample)[kSample]) const {
    const T* const corner = reinterpret_cast<const T*>(x) + Index{example} * plan.rows * channels +
                            channel.column - channel.in_group;
#pragma unroll
    for (unsigned i = 0; i < kSample; ++i) {
      const unsigned row = __umulhi((i + 1) * 0x9e3779b9u, plan.rows);
      sample[i] = corner[Index{row} * channels + __umulhi((i + 1) * 0x6a09e667u, group_size)];
    }
  }

  // The median of three medians. Outliers do not move it, and it is the value of a flat group.
  static XDNN_DEVICE float origin_of(const T (&sample)[kSample]) {
    const auto of_three = [&](int i) {
      return median(widen(sample[i]), widen(sample[i + 1]), widen(sample[i + 2]));
    };
    const float middle = median(of_three(0), of_three(3), of_three(6));
    return is_finite(middle) ? middle : 0;
  }

  XDNN_DEVICE void operator()(Item item) const {
    const Walk<kColumns, Slabs::kAheadForward> walk(item, plan);
    const Channel channel = channel_of(item, walk);
    // Without a result there is no second walk, and the next layer reads x instead.
    const auto fetch = [&](Slot slot, unsigned at, Reuse reuse) {
      slot.start_copy(x + at, result ? reuse : Reuse::likely());
    };
    float own_scale = 0, own_bias = 0, origins[kColumns];
    T sample[kSample] = {};
    // These loads go first, since everything else waits for them.
    if (item.thread() < walk.channels) {
      draw(channel, walk.example, sample);
      own_scale = scale[channel.parameter], own_bias = bias[channel.parameter];
    }
    walk.start(fetch);
    const float origin = origin_of(sample);
    walk.hand_out(origin, origins);
    const auto sums = walk.forth(fetch, [&](Slot slot, unsigned, SumPairs<kColumns>& sums) {
      const Values<T> v = unpack<T>(*slot);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const float deviation = v[i] - origins[i];
        sums.first(i) += deviation, sums.second(i) += deviation * deviation;
      }
    });
    if (residual) walk.fetch_for_kept(residual, 1);

    const float2* const table = walk.totals(sums);
    Affine affine = {}, affines[kColumns];
    if (item.thread() < walk.channels) {
      const float2 total = over_group(table, channel);
      const auto found =
          GroupStatistics::around(origin, total.x / group_values(), total.y / group_values());
      if (channel.writes && channel.in_group == 0) statistics.store(channel.group, found);
      affine = Affine::of(found, Spread::of(found.variance, epsilon, epsilon_outside), own_scale,
                          own_bias);
    }
    if (!result) return;
    walk.hand_out(affine, affines);

    specialise(activation, residual, [&](auto activate, auto adds) {
      const auto fetch_again = [&](Slot slot, unsigned at, Reuse reuse) {
        slot.start_copy(x + at, reuse);
        if (adds) (slot + 1).start_copy(residual + at, reuse);
      };
      walk.back(fetch_again, [&](Slot slot, unsigned at, bool) {
        Values<T> v = unpack<T>(*slot);
#pragma unroll
        for (int i = 0; i < kColumns; ++i) v[i] = affines[i](v[i]);
        if (adds) add_vector<T>(v, *(slot + 1));
        result[at] = pack<T>(activate(v));
      });
    });
  }
};

// A band has x, dy, and perhaps a third array: the residual on the first walk, and the addend on
// the second. The first walk takes dy through the activation, and rounds it as plain JAX does. That
// is also the residual's gradient, which the second walk then reads in place of dy.
template <class T>
struct Backward : Inputs {
  static constexpr int kColumns = kPerVector<T>;
  const uint4 *dy, *addend;
  uint4* dresidual;
  const float *dmean, *dvariance;
  float *dscale, *dbias;
  bool from_result;

  // The cotangent of the activation's input.
  XDNN_DEVICE Values<T> gradient(auto activate, bool adds, const Affine* affines, Values<T> v,
                                 Slot slot) const {
    if (adds && from_result) {
      v = unpack<T>(*(slot + 2));
    } else {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) v[i] = affines[i](v[i]);
      if (adds) add_vector<T>(v, *(slot + 2));
    }
    return activate.gradient(unpack<T>(*(slot + 1)), v);
  }

  XDNN_DEVICE auto first_fetch(bool adds) const {
    return [=, this](Slot slot, unsigned at, Reuse reuse) {
      slot.start_copy(x + at, reuse);
      (slot + 1).start_copy(dy + at, adds ? Reuse::none() : reuse);
      if (adds) (slot + 2).start_copy(residual + at, Reuse::none());
    };
  }

  XDNN_DEVICE void operator()(Item item) const {
    const Walk<kColumns, Slabs::kAheadBackward> walk(item, plan);
    const Channel channel = channel_of(item, walk);
    const GroupStatistics found = statistics.load(channel.group);
    const float own_scale = scale[channel.parameter], own_bias = bias[channel.parameter];
    const float own_dmean = dmean[channel.group], own_dvariance = dvariance[channel.group];
    walk.start(first_fetch(residual));
    const Spread spread = Spread::of(found.variance, epsilon, epsilon_outside);
    Affine affines[kColumns];
    walk.hand_out(Affine::of(found, spread, own_scale, own_bias), affines);
    SumPairs<kColumns> sums;
    specialise(activation, residual, [&](auto activate, auto adds) {
      sums = walk.forth(first_fetch(adds), [&](Slot slot, unsigned at, SumPairs<kColumns>& sums) {
        const Values<T> v = unpack<T>(*slot), g = gradient(activate, adds, affines, v, slot);
        const uint4 bits = pack<T>(g);
        if (activate.exists()) *(slot + 1) = bits;
        if (adds) dresidual[at] = bits;
#pragma unroll
        for (int i = 0; i < kColumns; ++i)
          sums.first(i) += g[i] * (v[i] - affines[i].centre), sums.second(i) += g[i];
      });
    });
    if (addend) walk.fetch_for_kept(addend, 2);

    float2* const table = walk.totals(sums);
    const bool concludes = item.thread() < walk.channels;
    if (concludes) {
      const auto [product, for_bias] = table[channel.in_slab];
      const float for_scale = (product - found.rest * for_bias) * spread.inverse;
      if (channel.writes) dscale[channel.index] = for_scale, dbias[channel.index] = for_bias;
      table[channel.in_slab] = {for_scale * own_scale, for_bias * own_scale};
    }
    if (group_size > 1) item.barrier();
    Correction correction = {}, corrections[kColumns];
    if (concludes) {
      const float2 total = over_group(table, channel);
      correction = Correction::of(total.x, total.y, own_dmean, own_dvariance, found.rest, spread,
                                  group_values());
    }
    walk.hand_out(correction, corrections);

    const uint4* const second = residual ? dresidual : dy;
    specialise(residual ? NormActivation{} : activation, addend, [&](auto activate, auto adds) {
      const auto fetch_again = [&](Slot slot, unsigned at, Reuse reuse) {
        slot.start_copy(x + at, reuse), (slot + 1).start_copy(second + at, reuse);
        if (adds) (slot + 2).start_copy(addend + at, reuse);
      };
      walk.back(fetch_again, [&](Slot slot, unsigned at, bool is_kept) {
        Values<T> v = unpack<T>(*slot);
        uint4 bits = *(slot + 1);
        if (activate.exists() && !is_kept)
          bits = pack<T>(gradient(activate, false, affines, v, slot));
        const Values<T> g = unpack<T>(bits);
#pragma unroll
        for (int i = 0; i < kColumns; ++i) v[i] = corrections[i](affines[i], v[i], g[i]);
        if (adds) add_vector<T>(v, *(slot + 2));
        result[at] = pack<T>(v);
      });
    });
  }
};

void enqueue(const ChannelNorm& problem, Stream& stream) {
  auto* const records = stream.workspace<float4>(Slabs::record_count(problem));
  if (stream.is_dry()) return;
  const Device device = Device::current();
  const Array addend = addend_of(problem);
  const int arrays = 1 + problem.backward + (problem.residual.data || addend.data);
  const Slabs plan = Slabs::plan(problem, device, arrays, records);
  const int channels = int(problem.channels());
  const Inputs inputs = {
      .plan = plan,
      .x = vectors(problem.x),
      .residual = vectors(problem.residual),
      .result = vectors(problem.result),
      .scale = floats(problem.scale),
      .bias = floats(problem.bias),
      .channels = channels,
      .group_size = int(problem.group_size),
      .parameter_stride = problem.scale.elements() > channels ? channels : 0,
      .by_group_size = Divisor64(problem.group_size),
      .epsilon = problem.epsilon,
      .epsilon_outside = problem.epsilon_outside,
      .activation = problem.activation,
      .statistics = {floats(problem.mean), floats(problem.mean_rest), floats(problem.variance)}};
  const Index examples = problem.x.elements() / plan.rows / channels;
  const auto launch = [&](const auto& kernel) {
    launch_blocks(kernel, device, examples * plan.slabs * plan.parts, plan.sheets(), plan.parts > 1,
                  stream);
  };
  with_float(problem.x.type, [&]<class T>(T) {
    if (!problem.backward) return launch(Forward<T>{inputs});
    launch(Backward<T>{inputs, vectors(problem.dy), vectors(addend), vectors(problem.dresidual),
                       floats(problem.dmean), floats(problem.dvariance), floats(problem.dscale),
                       floats(problem.dbias), problem.from_result});
  });
}

}  // namespace
}  // namespace norm

Launch plan_norm(const ChannelNorm& problem) {
  const Index parameters = problem.scale.elements();
  const bool suits =
      norm::is_plain(problem) &&
      norm::are_vectors_of(problem.x.type, {&problem.x, &problem.result, &problem.residual,
                                            &problem.dy, &problem.dresidual}) &&
      norm::Slabs::can_hold(problem) &&
      (parameters == problem.channels() ||
       parameters == problem.mean.elements() * problem.group_size);
  if (!suits) return {};
  return [&problem](Stream& stream) { norm::enqueue(problem, stream); };
}

}  // namespace xdnn::cuda
