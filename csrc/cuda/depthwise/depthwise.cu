// A depthwise convolution and its data gradient.
#include "cuda/depthwise/strips.h"
#include "cuda/shared/output.h"

namespace xdnn::cuda {
namespace {

constexpr int kBlock = 256;
constexpr Index kBudget = 56 << 10;

struct Plan {
  OutputTiling tiling;
  SharedBuffer source_box, weight_box;
  Images source, weights;
  Divisor32 slabs, quads, lines, strips, stride;
  int tasks;
  InlineEpilogue output;
};

template <class T, int kStrip, bool kWholeVectors>
struct Depthwise : Plan {
  static constexpr int kThreads = kBlock, kResident = 3;

  // Adds the products of one run of taps, for every line of the kernel.
  template <int kRun>
  XDNN_DEVICE void accumulate(Float4 (&sums)[kStrip], const OutputTile& tile, const Byte* x,
                              const Byte* w) const {
    const int pitch = source_box.pitch[2] * tiling.axes[2].step;
#pragma unroll 1
    for (int d = 0; d < tile.axes[0].taps;
         ++d, x += source_box.pitch[0], w += weight_box.pitch[0]) {
#pragma unroll 1
      for (int h = 0; h < tile.axes[1].taps; ++h) {
        Float4 taps[kRun];
#pragma unroll
        for (int t = 0; t < kRun; ++t)
          taps[t] = read_quad<T>(w + h * weight_box.pitch[1] + t * pitch);
#pragma unroll
        for (int i = 0; i < kStrip + kRun - 1; ++i) {
          const Float4 value = read_quad<T>(x + h * source_box.pitch[1] + i * pitch);
#pragma unroll
          for (int t = 0; t < kRun; ++t) {
            if (t <= i && i - t < kStrip) add_product(sums[i - t], value, taps[t]);
          }
        }
      }
    }
  }

  // Unless pixels are whole quads, they are finished in pairs of channels.
  template <class Row>
  XDNN_DEVICE void finish(Float4 (&sums)[kStrip], Index first_row, int column, Row row) const {
    const bool in_pairs = !kWholeVectors && output.columns % 4 != 0;
    if (!in_pairs) output.finish<T, 1>(sums, first_row, column, row);
#pragma unroll 1
    for (int c = 0; in_pairs && c < 4 && column + c < output.columns; c += 2) {
      Pack<float, 2> pairs[kStrip];
#pragma unroll
      for (int i = 0; i < kStrip; ++i)
        pairs[i] = {c ? sums[i][2] : sums[i][0], c ? sums[i][3] : sums[i][1]};
      output.finish<T, 1>(pairs, first_row, column + c, row);
    }
  }

  XDNN_DEVICE void operator()(Item item) const {
    int index = int(item.group());
    const int first_vector = slabs.take(index) * source_box.vectors.value;
    const OutputTile tile = tiling.tile(index);
    if (tile.is_empty()) return;
    Byte* const xs = item.local<Byte>();
    Byte* const ws = xs + source_box.bytes();
    copy_by<kThreads, kWholeVectors>(source.access, xs, source_box,
                                     tiling.source(source, tile, first_vector));
    copy_by<kThreads, kWholeVectors>(source.access, ws, weight_box,
                                     tiling.weights(weights, tile, first_vector));
    await_copies();

    const AxisTiling(&axes)[kSpatialAxes] = tiling.axes;
    const int step = axes[2].step, taps = tile.axes[2].taps;
    for (int task = item.thread(); task < tasks; task += kThreads) {
      int d = task;
      const int quad = quads.take(d), h = lines.take(d), w = strips.take(d) * kStrip;
      const int column = first_vector * (source.access / int(sizeof(T))) + 4 * quad;
      if (column >= output.columns || d >= tile.axes[0].outputs || h >= tile.axes[1].outputs ||
          w >= tile.axes[2].outputs)
        continue;
      const int corner = d * axes[0].step * source_box.pitch[0] +
                         h * axes[1].step * source_box.pitch[1] + w * step * source_box.pitch[2];
      Float4 sums[kStrip] = {};
#pragma unroll 1
      for (int lattice = 0; lattice < step; ++lattice) {
#pragma unroll 1
        for (int tap = lattice; tap < taps; tap += kMaxRun * step) {
          const int offset = tap * source_box.pitch[2] + quad * int(4 * sizeof(T));
          with_run(stride.quotient(taps - tap + step - 1), [&](auto run) {
            accumulate<run()>(sums, tile, xs + corner + offset, ws + offset);
          });
        }
      }
      const int count = tile.axes[2].outputs - w;
      finish(sums, tiling.first_row(tile) + tiling.row(tile, d, h, w), column,
             [&](int i) { return i < count ? i * axes[2].phases.value : -1; });
    }
  }
};

}  // namespace

Launch plan_depthwise(const Convolution& problem) {
  if (!is_depthwise(problem)) return {};
  const DType type = problem.lhs.type;
  Plan plan = {OutputTiling(problem)};
  OutputTiling& tiling = plan.tiling;
  const int strip = strip_length(problem, tiling);
  plan.source = Images(problem.lhs.data, problem.groups, type);
  plan.weights = Images(problem.rhs.data, problem.groups, type);
  const Index pixel_bytes = round_up(problem.groups * size_of(type), kVectorBytes);
  const Index slab = fit_slab(
      tiling, pixel_bytes, kWidestSlab, spread_budget(problem, kBudget),
      [&](Index bytes, Index budget) {
        return Footprint{.budget = budget,
                         .source_bytes = bytes,
                         .fixed_bytes = volume(tiling.taps()) * bytes,
                         .width_step = strip};
      },
      [](Index) { return 1.0; });
  if (!slab) return {};
  const Shape tile = tiling.tile_shape();
  plan.source_box = SharedBuffer(tiling.source_shape(tile), slab, slab, kBlock, plan.source.access);
  plan.source_box.stagger_lines(tiling.axes[1].step, slab);
  plan.weight_box = SharedBuffer(tiling.taps(), slab, slab, kBlock, plan.source.access);
  plan.slabs = ceil_div(pixel_bytes, slab);
  plan.quads = slab / (4 * size_of(type));
  plan.lines = tile[1], plan.strips = tile[2] / strip, plan.stride = tiling.axes[2].step;
  plan.tasks = int(plan.quads.value * volume(tile) / strip);
  return [=, &problem](Stream& stream) mutable {
    with_output(problem, stream, [&](const InlineEpilogue& output) {
      plan.output = output;
      with_strip(problem, strip, [&](auto x, auto length, auto whole) {
        stream.launch(Depthwise<decltype(x), length(), whole()>{plan},
                      plan.tiling.count() * plan.slabs.value,
                      plan.source_box.bytes() + plan.weight_box.bytes());
      });
    });
  };
}

}  // namespace xdnn::cuda
