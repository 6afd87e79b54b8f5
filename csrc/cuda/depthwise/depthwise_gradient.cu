// The weight gradient of a depthwise convolution. A thread keeps the sums of one run of taps
// through all of its block's tiles. Threads with the same run take different strips, as a team.
#include "cuda/depthwise/strips.h"
#include "cuda/shared/partial_sums.h"

namespace xdnn::cuda {
namespace {

constexpr int kBlock = 256, kBlocksResident = 3;
constexpr Index kBudget = 72 << 10;

struct Plan {
  OutputTiling tiling;
  SharedBuffer x_buffer, y_buffer;
  Images x, y;
  Divisor32 slabs, quads, lines, strips;
  Divisor32 kernel_lines, kernel_planes, runs, lattices;  // `runs` for each lattice.
  int run_length, teams, tasks, tiles, shares, channels;
  float* parts;
};

template <class T, int kStrip, bool kWholeVectors>
struct DepthwiseGradient : Plan {
  static constexpr int kThreads = kBlock, kResident = kBlocksResident;

  template <int kRun>
  XDNN_DEVICE void accumulate(Float4 (&sums)[kMaxRun], const OutputTile& tile, const Byte* xs,
                              const Byte* ys, int team) const {
    const AxisTiling(&axes)[kSpatialAxes] = tiling.axes;
    const int y_pitch = y_buffer.pitch[2], x_pitch = y_pitch * axes[2].step;
#pragma unroll 1
    for (int task = team; task < tasks; task += teams) {
      int d = task;
      const int h = lines.take(d), w = strips.take(d) * kStrip;
      // Outputs past the edge are left out: as zeros they would spread a NaN of x to other taps.
      if (d >= tile.axes[0].outputs || h >= tile.axes[1].outputs) continue;
      const int count = tile.axes[2].outputs - w;
      const Byte* const x = xs + d * axes[0].step * x_buffer.pitch[0] +
                            h * axes[1].step * x_buffer.pitch[1] + w * x_pitch;
      const Byte* const y = ys + d * y_buffer.pitch[0] + h * y_buffer.pitch[1] + w * y_pitch;
      if (count < kStrip) {
#pragma unroll 1
        for (int j = 0; j < count; ++j) {
          const Float4 slope = read_quad<T>(y + j * y_pitch);
#pragma unroll
          for (int t = 0; t < kRun; ++t)
            add_product(sums[t], read_quad<T>(x + (j + t) * x_pitch), slope);
        }
        continue;
      }
      Float4 values[kStrip + kRun - 1];
#pragma unroll
      for (int i = 0; i < kStrip + kRun - 1; ++i) {
        values[i] = read_quad<T>(x + i * x_pitch);
        if (const int j = i - (kRun - 1); j >= 0) {
          const Float4 slope = read_quad<T>(y + j * y_pitch);
#pragma unroll
          for (int t = 0; t < kRun; ++t) add_product(sums[t], values[j + t], slope);
        }
      }
    }
  }

  XDNN_DEVICE void operator()(Item item) const {
    int share = int(item.group()), team = item.thread();
    const int first_vector = slabs.take(share) * x_buffer.vectors.value;
    const int quad = quads.take(team), h = kernel_lines.take(team), d = kernel_planes.take(team);
    const int run = runs.take(team),
              first_tap = lattices.take(team) + run * run_length * lattices.value;
    const int quad_offset = quad * int(4 * sizeof(T));
    const int corner =
        quad_offset + d * x_buffer.pitch[0] + h * x_buffer.pitch[1] + first_tap * x_buffer.pitch[2];
    Byte* const xs = item.local<Byte>();
    Byte* const ys = xs + x_buffer.bytes();

    Float4 sums[kMaxRun] = {};
    for (int index = share; index < tiles; index += shares) {
      const OutputTile tile = tiling.tile(index);
      if (tile.is_empty()) continue;
      copy_by<kThreads, kWholeVectors>(x.access, xs, x_buffer,
                                       tiling.source(x, tile, first_vector));
      copy_by<kThreads, kWholeVectors>(x.access, ys, y_buffer,
                                       tiling.outputs(y, tile, first_vector));
      await_copies();
      if (team < teams)
        with_run(run_length, [&](auto length) {
          accumulate<length()>(sums, tile, xs + corner, ys + quad_offset, team);
        });
      item.barrier();
    }

    const AxisTiling(&axes)[kSpatialAxes] = tiling.axes;
    const int column = first_vector * (x.access / int(sizeof(T))) + 4 * quad;
    const int members =
        quads.value * kernel_lines.value * kernel_planes.value * runs.value * lattices.value;
    const Index line = (Index{share} * axes[0].kernel + d) * axes[1].kernel + h;
    Float4* const exchange = item.local<Float4>() + item.thread();
#pragma unroll
    for (int t = 0; t < kMaxRun; ++t) exchange[t * kThreads] = sums[t];
    item.barrier();
    for (int t = team; t < run_length && team < teams; t += teams) {
      const int tap = first_tap + t * lattices.value;
      if (tap >= axes[2].kernel || column >= channels) break;
      Float4 total = {};
      for (int other = 0; other < teams; ++other)
        add_product(total, exchange[t * kThreads + (other - team) * members], {1, 1, 1, 1});
      float* const target = parts + (line * axes[2].kernel + tap) * channels + column;
      write_channels<2>(target, {total[0], total[1]});
      if (kWholeVectors || column + 2 < channels)
        write_channels<2>(target + 2, {total[2], total[3]});
    }
  }
};

}  // namespace

Launch plan_depthwise_gradient(const Convolution& problem) {
  if (!is_depthwise(problem)) return {};
  const DType type = problem.lhs.type;
  Plan plan = {OutputTiling(problem)};
  OutputTiling& tiling = plan.tiling;
  AxisTiling& last = tiling.axes[2];
  const Index lattice_taps = ceil_div(last.taps, last.step);
  plan.run_length = int(even_piece(lattice_taps, kMaxRun));
  plan.runs = ceil_div(lattice_taps, plan.run_length), plan.lattices = last.step;
  plan.kernel_planes = tiling.axes[0].taps, plan.kernel_lines = tiling.axes[1].taps;
  // All runs have one length. The sums of taps past the kernel's end are dropped.
  last.taps = plan.runs.value * plan.run_length * last.step;
  const Index quad_bytes = 4 * size_of(type),
              pixel_bytes = round_up(problem.groups * size_of(type), kVectorBytes);
  const Index jobs = volume(tiling.taps()) / plan.run_length;
  const int strip = strip_length(problem, tiling);
  const Index widest = smaller(kWidestSlab, kBlock / jobs * quad_bytes);
  const Index slab = fit_slab(
      tiling, pixel_bytes, widest, spread_budget(problem, kBudget),
      [&](Index bytes, Index budget) {
        return Footprint{
            .budget = budget, .source_bytes = bytes, .output_bytes = bytes, .width_step = strip};
      },
      [&](Index bytes) {
        return double(kBlock) / double(kBlock - kBlock % (jobs * bytes / quad_bytes));
      });
  if (!slab) return {};
  const Shape tile = tiling.tile_shape();
  plan.x = Images(problem.lhs.data, problem.groups, type);
  plan.y = Images(problem.rhs.data, problem.groups, type);
  plan.x_buffer = SharedBuffer(tiling.source_shape(tile), slab, slab, kBlock, plan.x.access);
  plan.x_buffer.stagger_lines(1, slab);
  plan.y_buffer = SharedBuffer(tile, slab, slab, kBlock, plan.x.access);
  plan.y_buffer.stagger_lines(1, slab);
  plan.slabs = ceil_div(pixel_bytes, slab), plan.quads = slab / quad_bytes;
  plan.lines = tile[1], plan.strips = tile[2] / strip;
  plan.teams = int(kBlock / (jobs * plan.quads.value));
  plan.tasks = int(volume(tile) / strip), plan.tiles = int(tiling.count());
  plan.channels = int(problem.groups);
  const Index local_bytes =
      larger(plan.x_buffer.bytes() + plan.y_buffer.bytes(), kMaxRun * kBlock * sizeof(Float4));
  return [=, &problem](Stream& stream) mutable {
    const PartialSums sums(problem, stream, plan.tiles, plan.slabs.value, kBlocksResident,
                           local_bytes);
    plan.shares = sums.shares(), plan.parts = sums.data();
    with_strip(problem, strip, [&](auto x, auto length, auto whole) {
      stream.launch(DepthwiseGradient<decltype(x), length(), whole()>{plan},
                    Index{plan.shares} * plan.slabs.value, local_bytes);
    });
    sums.add_up();
  };
}

}  // namespace xdnn::cuda
