// Batch norm, group norm and instance norm. An example is a panel, and its pixels are the rows.
// Each direction sums in runs, lets a team conclude each group, and writes its result in runs.
#include "gpu/device/offset_map.h"
#include "gpu/layers.h"
#include "gpu/norm/activation.h"
#include "gpu/norm/channel_formulas.h"
#include "gpu/norm/output.h"
#include "gpu/norm/runs.h"

namespace xdnn::gpu {
namespace {

// Sums of `x - origin` and of its square. The origin follows the mean, so that little cancels.
struct alignas(16) Moments {
  float origin, deviations, squares, count;

  XDNN_DEVICE void move_to(float target) {
    const float step = target - origin, rest = deviations - count * step;
    if (is_finite(squares)) squares -= step * (deviations + rest);
    origin = target, deviations = rest;
  }

  XDNN_DEVICE void follow_mean() {
    if (is_finite(squares)) move_to(origin + deviations / count);
  }
};

struct Measure {
  static constexpr int kThreads = Runs::kThreads, kBlockRows = 8;
  Runs runs;
  FloatArray x;
  Moments* records;

  XDNN_DEVICE void operator()(Item item) const {
    Run run;
    if (!runs.locate(item, run)) return;
    const Index corner = run.panel * runs.rows * runs.columns + run.column;
    const Float4 first = x.load(corner + run.first_row * runs.columns, run.count);
    Moments moments[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) moments[i] = {is_finite(first[i]) ? first[i] : 0, 0, 0, 0};
    // The first block is read twice, because its first row may be an outlier.
#pragma unroll 1
    for (Index block = run.first_row - kBlockRows; block < run.end_row; block += kBlockRows) {
      const Index start = larger(block, run.first_row);
      const Index end = smaller(start + kBlockRows, run.end_row);
      Float4 deviations = {}, squares = {};
      for (Index row = start; row < end; ++row) {
        const Float4 v = x.load(corner + row * runs.columns, run.count);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float d = v[i] - moments[i].origin;
          deviations[i] += d, squares[i] += d * d;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Moments& m = moments[i];
        m.deviations += deviations[i], m.squares += squares[i], m.count += float(int(end - start));
        m.follow_mean();
        if (block < run.first_row) m = {m.origin, 0, 0, 0};
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < run.count) global(records)[run.record + i * runs.per_column] = moments[i];
    }
  }
};

// A team takes the records of one group, which lie together.
struct FindStatistics {
  const Moments* records;
  Index per_group;
  float size;  // The values in a group.
  StatisticsArrays statistics;

  template <class Team>
  XDNN_DEVICE void operator()(Team team) const {
    const Moments* own = global(records) + team.number() * per_group;
    Moments all = {per_group > 0 ? own->origin : 0, 0, 0, size};
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      if (const float step = all.deviations / size; is_finite(step)) all.origin += step;
      LongSum deviations, squares;
      team.for_each(per_group, [&](Index number) {
        Moments record = own[number];
        record.move_to(all.origin);
        deviations.add(record.deviations), squares.add(record.squares / size);
      });
      all.deviations = team.sum(deviations), all.squares = team.sum(squares);
    }
    if (team.member() > 0) return;
    statistics.store(team.number(),
                     GroupStatistics::around(all.origin, all.deviations / size, all.squares));
  }
};

// For the four channels of a run.
struct Factors {
  Affine affine[4];
  Float4 rest, inverse;

  XDNN_DEVICE Float4 apply(Float4 x) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = affine[i](x[i]);
    return x;
  }
};

// What the kernels read once the statistics are known.
struct Channels {
  Runs runs;
  FloatArray x, residual;
  const float *scale, *bias;
  OffsetMap<1> parameters;  // From an example to its scale and bias.
  Divisor64 group_size;
  StatisticsArrays statistics;
  float epsilon, epsilon_outside;
  NormActivation activation;
  bool from_result;

  XDNN_DEVICE Index group_of(const Run& run, int lane) const {
    Index index = run.panel * runs.columns + run.column + (lane < run.count ? lane : 0);
    group_size.take(index);
    return index;
  }

  XDNN_DEVICE Factors factors_of(const Run& run) const {
    const Index first = parameters.at(run.panel)[0] + run.column;
    Factors f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Index parameter = first + (i < run.count ? i : 0);
      const GroupStatistics own = statistics.load(group_of(run, i));
      const Spread spread = Spread::of(own.variance, epsilon, epsilon_outside);
      f.affine[i] = Affine::of(own, spread, global(scale)[parameter], global(bias)[parameter]);
      f.rest[i] = own.rest, f.inverse[i] = spread.inverse;
    }
    return f;
  }

  // The activation's input, given x.
  XDNN_DEVICE Float4 before_activation(const Factors& f, Float4 v, Index index, int count) const {
    v = f.apply(v);
    if (!residual) return v;
    const Float4 addend = residual.load(index, count);
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = from_result ? addend[i] : v[i] + addend[i];
    return v;
  }

  // Calls `body(index, x)` for the run's quad in each row.
  template <class Body>
  XDNN_DEVICE void for_rows(const Run& run, Body body) const {
    const Index before = run.panel * runs.rows;
#pragma unroll 1
    for (Index row = before + run.first_row; row < before + run.end_row; ++row) {
      const Index index = row * runs.columns + run.column;
      body(index, x.load(index, run.count));
    }
  }
};

struct Normalize : Channels, InNarrowSubGroups {
  static constexpr int kThreads = Runs::kThreads;
  NormOutput output;

  XDNN_DEVICE void operator()(Item item) const {
    Run run;
    if (!runs.locate(item, run)) return;
    const Factors f = factors_of(run);
    for_rows(run, [&](Index index, Float4 v) {
      v = activate(activation, before_activation(f, v, index, run.count));
      output.store(index, v, run.count);
    });
  }
};

struct SumGradients : Channels {
  static constexpr int kThreads = Runs::kThreads;
  FloatArray dy, dresidual;
  GradientRecord* records;

  XDNN_DEVICE void operator()(Item item) const {
    Run run;
    if (!runs.locate(item, run)) return;
    const Factors f = factors_of(run);
    Float4 products = {}, gradients = {};
    for_rows(run, [&](Index index, Float4 v) {
      const Float4 g = activation_gradient(activation, dy.load(index, run.count),
                                           before_activation(f, v, index, run.count));
      if (dresidual) dresidual.store(index, g, run.count);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        products[i] += g[i] * (v[i] - f.affine[i].centre - f.rest[i]), gradients[i] += g[i];
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) products[i] *= f.inverse[i];
    leave_gradients(records, runs, run, products, gradients);
  }
};

// A team takes the channels of one group.
struct FindCorrections : Channels {
  const float *dscale, *dbias, *dmean, *dvariance;
  Divisor64 groups;  // Of an example.
  Correction* corrections;

  template <class Team>
  XDNN_DEVICE void operator()(Team team) const {
    const Index group = team.number(), channels = group_size.value();
    Index example = group;
    const Index first = groups.take(example) * channels;
    const float* own_scale = global(scale) + parameters.at(example)[0] + first;
    LongSum products, gradients;
    team.for_each(channels, [&](Index c) {
      products.add(global(dscale)[group * channels + c] * own_scale[c]);
      gradients.add(global(dbias)[group * channels + c] * own_scale[c]);
    });
    const float product = team.sum(products), gradient = team.sum(gradients);
    if (team.member() > 0) return;
    const GroupStatistics own = statistics.load(group);
    global(corrections)[group] = Correction::of(
        product, gradient, global(dmean)[group], global(dvariance)[group], own.rest,
        Spread::of(own.variance, epsilon, epsilon_outside), float(runs.rows * channels));
  }
};

struct Differentiate : Channels {
  static constexpr int kThreads = Runs::kThreads;
  FloatArray dy;
  const Correction* corrections;
  NormOutput output;

  XDNN_DEVICE void operator()(Item item) const {
    Run run;
    if (!runs.locate(item, run)) return;
    const Factors f = factors_of(run);
    Correction c[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) c[i] = global(corrections)[group_of(run, i)];
    for_rows(run, [&](Index index, Float4 v) {
      const Float4 g = activation_gradient(activation, dy.load(index, run.count), f.apply(v));
#pragma unroll
      for (int i = 0; i < 4; ++i) v[i] = c[i](f.affine[i], v[i], g[i]);
      output.store(index, v, run.count);
    });
  }
};

Channels channels_of(const ChannelNorm& problem, Stream& stream) {
  const Dimensions& shape = problem.x.shape;
  std::vector<OffsetMap<1>::Axis> examples;
  for (int axis = 0; axis < problem.example_axes; ++axis)
    examples.push_back({shape[axis], {problem.scale.stride(axis)}});
  const OffsetMap<1> parameters(examples, stream);
  Index pixels = 1;
  for (int axis = problem.example_axes; axis + 1 < problem.x.rank(); ++axis) pixels *= shape[axis];
  return {.runs = {parameters.count(), pixels, problem.channels()},
          .x = {problem.x, problem.channels()},
          .residual = {problem.residual, problem.channels()},
          .scale = floats(problem.scale),
          .bias = floats(problem.bias),
          .parameters = parameters,
          .group_size = Divisor64(problem.group_size),
          .statistics = {floats(problem.mean), floats(problem.mean_rest), floats(problem.variance)},
          .epsilon = problem.epsilon,
          .epsilon_outside = problem.epsilon_outside,
          .activation = problem.activation,
          .from_result = problem.from_result};
}

void run_forward(const ChannelNorm& problem, const Channels& channels, Stream& stream) {
  const Runs& runs = channels.runs;
  auto* records = stream.workspace<Moments>(runs.records());
  stream.launch(Measure{runs, channels.x, records}, runs.groups());
  const Index per_group = runs.per_column * problem.group_size;
  const float size = float(runs.rows * problem.group_size);
  launch_teams(FindStatistics{records, per_group, size, channels.statistics},
               problem.mean.elements(), per_group, stream);
  write_result(problem, runs.columns, stream, [&](const NormOutput& output) {
    stream.launch(Normalize{channels, {}, output}, runs.groups());
  });
}

void run_backward(const ChannelNorm& problem, Channels channels, Stream& stream) {
  const Runs& runs = channels.runs;
  const FloatArray dy(problem.dy, runs.columns), dresidual(problem.dresidual, runs.columns);
  auto* records = stream.workspace<GradientRecord>(runs.records());
  stream.launch(SumGradients{channels, dy, dresidual, records}, runs.groups());
  add_gradients(records, runs, problem.dscale, problem.dbias, stream);

  const Index groups = problem.mean.elements();
  auto* corrections = stream.workspace<Correction>(groups);
  launch_teams(FindCorrections{channels, floats(problem.dscale), floats(problem.dbias),
                               floats(problem.dmean), floats(problem.dvariance),
                               Divisor64(runs.columns / problem.group_size), corrections},
               groups, problem.group_size, stream);
  // The residual's gradient has been through the activation already.
  if (dresidual) channels.activation = {};
  write_result(problem, runs.columns, stream, [&](const NormOutput& output) {
    stream.launch(Differentiate{channels, dresidual ? dresidual : dy, corrections, output},
                  runs.groups());
  });
}

}  // namespace

void run(const ChannelNorm& problem, Stream& stream) {
  const Channels channels = channels_of(problem, stream);
  problem.backward ? run_backward(problem, channels, stream)
                   : run_forward(problem, channels, stream);
}

std::string kernel_name(const ChannelNorm&) { return "runs of pixels"; }

}  // namespace xdnn::gpu
