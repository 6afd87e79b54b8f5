// The weight gradient of a convolution with few channels, on tensor cores. A fragment's rows are 16
// channels at one tap, its columns are features, and the sum runs over the tile's pixels. A warp
// keeps its job's fragments through all of its block's tiles; warps with one job form a team.
#include <algorithm>

#include "cuda/narrow/supergroups.h"
#include "cuda/shared/partial_sums.h"

namespace xdnn::cuda {
namespace {

constexpr int kBlock = 256, kWarps = kBlock / kWarp, kBlocksResident = 2;
constexpr int kZeroBytes = 64;  // A row of zeros, read in place of a pixel past the edge.

struct Plan {
  OutputTiling tiling;
  Supergroups supergroups;
  SharedBuffer x_buffer, y_buffer;
  FoldedImages x, y;
  Divisor32 supergroup_slabs, feature_slabs, job_groups;  // How the work is split between blocks.
  // How it is split within a block. `tap_rows` counts the fragments of one tap.
  Divisor32 jobs, column_blocks, row_blocks, tap_rows;
  Divisor32 width, height;
  int slab_supergroups, slab_features, teams, tiles, shares, pixels;
  Index weights;
  float* parts;
};

XDNN_DEVICE unsigned load_word(unsigned address) {
  unsigned word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

// A warp's job has `kDown` by `kAcross` fragments.
template <class T, int kDown, int kAcross>
struct NarrowGradient : Plan {
  static constexpr int kThreads = kBlock, kResident = kBlocksResident;
  static constexpr int kStepPixels = kStepBytes / sizeof(T), kRowBytes = kFragment * sizeof(T);
  using Sums = Float4[kDown][kAcross][2];

  // Where each pixel's window starts in the buffer, or -1. The window of an output past the edge
  // must not be read: its zero gradient would spread a NaN of x to other taps.
  XDNN_DEVICE void list_pixels(int* list, const OutputTile& tile) const {
    const AxisTiling(&axes)[kSpatialAxes] = tiling.axes;
    for (int i = threadIdx.x; i < pixels; i += kThreads) {
      int d = i;
      const int w = width.take(d), h = height.take(d);
      const bool real =
          d < tile.axes[0].outputs && h < tile.axes[1].outputs && w < tile.axes[2].outputs;
      list[i] = !real
                    ? -1
                    : d * axes[0].step * x_buffer.pitch[0] + h * axes[1].step * x_buffer.pitch[1] +
                          w * axes[2].step * x_buffer.pitch[2];
    }
  }

  XDNN_DEVICE void accumulate(Sums& sums, const int* windows, const unsigned (&rows)[kDown],
                              unsigned ys, unsigned zeros, int team) const {
    const int lane = threadIdx.x % kWarp, y_pitch = y_buffer.pitch[2];
#pragma unroll 1
    for (int first = team * kStepPixels; first < pixels; first += teams * kStepPixels) {
      uint4 b[kAcross];
      int window[2];
      if constexpr (sizeof(T) == 2) {
        window[0] = windows[first + lane % 8 + lane / 16 * 8];
#pragma unroll
        for (int n = 0; n < kAcross; ++n)
          b[n] = load_transposed_blocks(ys + (first + lane % 16) * y_pitch + n * kRowBytes +
                                        lane / 16 * kVectorBytes);
      } else {
        window[0] = windows[first + lane % 4], window[1] = windows[first + lane % 4 + 4];
#pragma unroll
        for (int n = 0; n < kAcross; ++n) {
          const unsigned low = ys + (first + lane % 4) * y_pitch + n * kRowBytes + lane / 4 * 4,
                         high = low + 4 * y_pitch;
          b[n] = rounded<T>(
              {load_word(low), load_word(high), load_word(low + 32), load_word(high + 32)});
        }
      }
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        const auto address = [&](int i) { return window[i] < 0 ? zeros : rows[m] + window[i]; };
        uint4 a;
        if constexpr (sizeof(T) == 2)
          a = load_transposed_blocks(address(0));
        else
          a = rounded<T>({load_word(address(0)), load_word(address(0) + 32), load_word(address(1)),
                          load_word(address(1) + 32)});
#pragma unroll
        for (int n = 0; n < kAcross; ++n) multiply<T>(sums[m][n], a, b[n]);
      }
    }
  }

  // Adds up the sums that a job's warps have left in `exchange`. Each warp takes some of the rows.
  XDNN_DEVICE void write_part(const float2* exchange, float* part, int team, int supergroup,
                              int first_row, int first_feature) const {
    const int lane = threadIdx.x % kWarp;
    Supergroups::Column columns[4 * kAcross];
#pragma unroll
    for (int i = 0; i < 4 * kAcross; ++i)
      columns[i] = supergroups.column(first_feature + i / 2 * 8 + lane % 4 * 2 + i % 2);
#pragma unroll 1
    for (int r = team; r < 2 * kDown; r += teams) {
      int tap = first_row + r / 2;
      const int channel = tap_rows.take(tap) * kFragment + r % 2 * 8 + lane / 4;
      const Supergroups::Row row = supergroups.row(supergroup, tap, channel);
      float totals[4 * kAcross] = {};
      for (int other = 0; other < teams; ++other) {
        const float2* const pairs = exchange + (other - team) * jobs.value * kWarp;
#pragma unroll
        for (int n = 0; n < 2 * kAcross; ++n) {
          const float2 pair = pairs[(r * 2 * kAcross + n) * kThreads];
          totals[2 * n] += pair.x, totals[2 * n + 1] += pair.y;
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kAcross; ++i) {
        const int index = supergroups.weight(row, columns[i]);
        if (index >= 0) part[columns[i].copy * weights + index] = totals[i];
      }
    }
  }

  XDNN_DEVICE void operator()(Item item) const {
    int share = int(item.group()), team = item.thread() / kWarp;
    int place = job_groups.take(share) * kWarps + jobs.take(team);
    const int first_feature = feature_slabs.take(share) * slab_features;
    const int first_supergroup = supergroup_slabs.take(share) * slab_supergroups;
    const int warp_feature = column_blocks.take(place) * kAcross * kFragment;
    const int first_row = row_blocks.take(place) * kDown, lane = item.thread() % kWarp;
    const bool works =
        team < teams && place < slab_supergroups && first_supergroup + place < supergroups.count;

    Byte* const xs = item.local<Byte>();
    Byte* const ys = xs + x_buffer.bytes();
    Byte* const zeros = ys + pixels * y_buffer.pitch[2];
    int* const windows = reinterpret_cast<int*>(zeros + kZeroBytes);
    for (Byte* at = ys + y_buffer.bytes() + 4 * item.thread(); at < zeros + kZeroBytes;
         at += 4 * kThreads)
      *reinterpret_cast<int*>(at) = 0;
    unsigned rows[kDown];
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      int d = min(first_row + m, supergroups.taps() * tap_rows.value - 1);
      const int row = tap_rows.take(d), w = supergroups.kernel[2].take(d),
                h = supergroups.kernel[1].take(d);
      rows[m] = shared_address(xs) + d * x_buffer.pitch[0] + h * x_buffer.pitch[1] +
                w * x_buffer.pitch[2] + (place * tap_rows.value + row) * kRowBytes +
                (sizeof(T) == 2 ? lane / 8 % 2 * kVectorBytes : lane / 4 * 4);
    }
    const unsigned warp_ys =
        shared_address(ys) + (place * slab_features + warp_feature) * sizeof(T);

    Sums sums = {};
    constexpr int kPerVector = kVectorBytes / sizeof(T);
    const int x_vector = first_supergroup * supergroups.channels / kPerVector,
              y_vector = (first_supergroup * supergroups.features + first_feature) / kPerVector;
    for (int index = share; index < tiles; index += shares) {
      const OutputTile tile = tiling.tile(index);
      if (tile.is_empty()) continue;
      x.copy<kThreads>(xs, x_buffer, tiling.source(x.images, tile, x_vector), tile.image, x_vector);
      y.copy<kThreads>(ys, y_buffer, tiling.outputs(y.images, tile, y_vector), tile.image,
                       y_vector);
      list_pixels(windows, tile);
      await_copies();
      if (works) accumulate(sums, windows, rows, warp_ys, shared_address(zeros), team);
      item.barrier();
    }
    item.barrier();  // Without a tile, nothing else separates this from the zeros above.
    float2* const exchange = item.local<float2>() + item.thread();
#pragma unroll
    for (int i = 0; i < 4 * kDown * kAcross; ++i) {
      const int r = i / (2 * kAcross), n = i % (2 * kAcross);
      const Float4& v = sums[r / 2][n / 2][n % 2];
      exchange[i * kThreads] = {v[r % 2 * 2], v[r % 2 * 2 + 1]};
    }
    item.barrier();
    if (works)
      write_part(exchange, parts + Index{share} * supergroups.copies * weights, team,
                 first_supergroup + place, first_row, first_feature + warp_feature);
  }
};

// Divides the weights among blocks and warps, in jobs of `down` by `across` fragments. Returns how
// many blocks that takes, each of which copies every tile of x.
Index divide(Plan& plan, DType type, int down, int across) {
  const Supergroups& supergroups = plan.supergroups;
  const int columns = across * kFragment;
  plan.row_blocks = ceil_div(supergroups.taps() * plan.tap_rows.value, down);
  const Index most_features = std::clamp(kWarps / plan.row_blocks.value * columns, 64, 128);
  plan.slab_features = int(even_piece(supergroups.features, most_features, columns));
  plan.feature_slabs = ceil_div(supergroups.features, plan.slab_features);
  const Index bytes = larger(supergroups.channels, supergroups.features) * size_of(type);
  plan.slab_supergroups =
      plan.feature_slabs.value > 1 ? 1 : int(supergroups_per_block(supergroups, bytes));
  plan.supergroup_slabs = ceil_div(supergroups.count, plan.slab_supergroups);
  plan.column_blocks = plan.slab_features / columns;
  const Index jobs =
      Index{plan.slab_supergroups} * plan.row_blocks.value * plan.column_blocks.value;
  plan.jobs = smaller(jobs, kWarps), plan.job_groups = ceil_div(jobs, kWarps);
  plan.teams = kWarps / plan.jobs.value;
  return Index{plan.supergroup_slabs.value} * plan.feature_slabs.value * plan.job_groups.value;
}

}  // namespace

Launch plan_narrow_gradient(const Convolution& problem) {
  const auto arrangement = arrange(problem);
  if (!arrangement) return {};
  const DType type = problem.lhs.type;
  Plan plan = {arrangement->tiling, arrangement->supergroups};
  OutputTiling& tiling = plan.tiling;
  const Supergroups& supergroups = plan.supergroups;
  plan.tap_rows = supergroups.channels / kFragment;
  const bool wide = supergroups.features % (2 * kFragment) == 0 &&
                    divide(plan, type, 4, 2) <= divide(plan, type, 9, 1);
  const int down = wide ? 4 : 9, across = wide ? 2 : 1;
  const Index blocks = divide(plan, type, down, across);

  const Index x_bytes = plan.slab_supergroups * supergroups.channels * size_of(type),
              x_pitch = conflict_free_pitch(x_bytes);
  const Index y_bytes = plan.slab_supergroups * plan.slab_features * size_of(type),
              y_pitch = conflict_free_pitch(y_bytes);
  const Index pixel_bytes = y_pitch + sizeof(int);
  const Footprint footprint = {.budget = spread_budget(problem, kMaxLocalBytes),
                               .source_bytes = x_pitch,
                               .output_bytes = pixel_bytes,
                               .fixed_bytes = kFragment * pixel_bytes + kZeroBytes};
  if (!tiling.fit_either(footprint)) return {};
  const Shape tile = tiling.tile_shape();
  plan.x_buffer = SharedBuffer(tiling.source_shape(tile), x_bytes, x_pitch, kBlock,
                               arrangement->x.access(type));
  plan.x_buffer.stagger_lines(tiling.axes[1].step, tile[2] * tiling.axes[2].step * x_pitch);
  plan.y_buffer = SharedBuffer(tile, y_bytes, y_pitch, kBlock, arrangement->y.access(type));
  plan.width = tile[2], plan.height = tile[1], plan.pixels = int(round_up(volume(tile), kFragment));
  plan.tiles = int(tiling.count()), plan.weights = problem.result.elements();

  return [=, &problem](Stream& stream) mutable {
    plan.x = arrangement->x.read(problem.lhs, stream),
    plan.y = arrangement->y.read(problem.rhs, stream);
    const Index local_bytes =
        larger(plan.x_buffer.bytes() + plan.pixels * pixel_bytes + kZeroBytes,
               kWarps * down * across * kFragment * kFragment * Index(sizeof(float)));
    const PartialSums sums(problem, stream, plan.tiles, blocks, kBlocksResident, local_bytes,
                           plan.supergroups.copies);
    plan.shares = sums.shares(), plan.parts = sums.data();
    with_float(type, [&]<class T>(T) {
      if (wide)
        return stream.launch(NarrowGradient<T, 4, 2>{plan}, blocks * plan.shares, local_bytes);
      stream.launch(NarrowGradient<T, 9, 1>{plan}, blocks * plan.shares, local_bytes);
    });
    sums.add_up();
  };
}

}  // namespace xdnn::cuda
