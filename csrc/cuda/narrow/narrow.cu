// A convolution with few channels, or its data gradient, on tensor cores. A warp multiplies 64 of
// the tile's pixels, gathered tap by tap from shared memory, by 16 or 32 columns of one supergroup.
#include "cuda/narrow/supergroups.h"
#include "cuda/shared/output.h"

namespace xdnn::cuda {
namespace {

constexpr int kBlock = 128, kFragments = 4, kPixels = kFragments * kFragment;
constexpr Index kBudget = 55 << 10;

// Packs the weights in the order in which the lanes will hold them: [supergroup][column
// block][tap][step of K][16 columns][lane]. The columns are permuted so that each lane ends up with
// the sums of neighbouring columns, and can store them at once.
template <class T>
struct PackWeights {
  static constexpr int kThreads = 128, kPerWord = 4 / sizeof(T), kPerVector = 4 * kPerWord;
  Supergroups supergroups;
  const T* weights;
  unsigned* packed;
  Divisor32 across, steps, taps, column_blocks;
  bool forward;

  XDNN_DEVICE void operator()(Item item) const {
    int supergroup = int(item.group());
    const int part = across.take(supergroup), step = steps.take(supergroup),
              tap = taps.take(supergroup);
    const int block = column_blocks.take(supergroup), word = item.thread() % 4,
              lane = item.thread() / 4;
    const int column =
        (block * 4 + lane / 8) * 4 * across.value + part * 4 + word / 2 * 2 + lane / 4 % 2;
    Pack<T, kPerWord> values;
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
      const int term = (2 * step + word % 2) * kPerVector + lane % 4 * kPerWord + i;
      const int index =
          supergroups.weight(supergroups.row(supergroup, tap, forward ? term : column),
                             supergroups.column(forward ? column : term));
      values[i] = index < 0 ? T{} : weights[index];
    }
    packed[item.group() * kThreads + item.thread()] =
        rounded<T>({reinterpret_cast<unsigned&>(values)}).x;
  }
};

struct Plan {
  OutputTiling tiling;
  SharedBuffer buffer;
  FoldedImages source;
  const uint4* weights;
  Divisor32 slabs, slab_supergroups, column_blocks;
  Divisor32 width, height, steps;  // The tile's width and height, and the steps of K in one tap.
  int supergroups, taps, pixels;   // The last is a multiple of kPixels.
  int slab_vectors;
  bool repairs;
  InlineEpilogue output;
  Direct direct;
};

// `kAcross` fragments of 16 columns for each warp.
template <class T, int kAcross>
struct Narrow : Plan {
  static constexpr int kThreads = kBlock, kResident = kAcross == 1 ? 4 : 3,
                       kQuads = 2 * kFragments * kAcross;

  // For each pixel: where its window starts in the buffer, and its row of the result or -1.
  XDNN_DEVICE void list_pixels(int2* list, const OutputTile& tile) const {
    const AxisTiling(&axes)[kSpatialAxes] = tiling.axes;
    for (int i = threadIdx.x; i < pixels; i += kThreads) {
      int d = i;
      const int w = width.take(d), h = height.take(d);
      const int corner = d * axes[0].step * buffer.pitch[0] + h * axes[1].step * buffer.pitch[1] +
                         w * axes[2].step * buffer.pitch[2];
      const bool real =
          d < tile.axes[0].outputs && h < tile.axes[1].outputs && w < tile.axes[2].outputs;
      list[i] = {d < axes[0].tile ? corner : 0, real ? tiling.row(tile, d, h, w) : -1};
    }
  }

  // For each step of the sum: its offset in the buffer, and in the packed weights.
  XDNN_DEVICE void list_steps(int2* list, int count, const OutputTile& tile) const {
    for (int i = threadIdx.x; i < count; i += kThreads) {
      int rest = i, tap = 0, tap_stride = 1;
      const int step = steps.take(rest);
      int offset = step * kStepBytes;
#pragma unroll
      for (int axis = kSpatialAxes - 1; axis >= 0; tap_stride *= tiling.axes[axis--].kernel) {
        const int t = rest % tile.axes[axis].taps;
        rest /= tile.axes[axis].taps;
        offset += t * buffer.pitch[axis];
        tap += (tile.axes[axis].first_tap + t * tiling.axes[axis].tap_step) * tap_stride;
      }
      list[i] = {offset, (tap * steps.value + step) * kAcross * kWarp};
    }
  }

  XDNN_DEVICE void operator()(Item item) const {
    int index = int(item.group());
    const int slab = slabs.take(index);
    const OutputTile tile = tiling.tile(index);
    if (tile.is_empty()) return;
    Byte* const xs = item.local<Byte>();
    const int first_vector = slab * slab_vectors;
    source.copy<kThreads>(xs, buffer, tiling.source(source.images, tile, first_vector), tile.image,
                          first_vector);
    int2* const pixel_list = reinterpret_cast<int2*>(xs + buffer.bytes());
    int2* const step_list = pixel_list + pixels;
    const int step_count = tile.axes[0].taps * tile.axes[1].taps * tile.axes[2].taps * steps.value;
    list_pixels(pixel_list, tile);
    list_steps(step_list, step_count, tile);
    await_copies();

    const int lane = item.thread() % kWarp;
    const int jobs = pixels / kPixels * slab_supergroups.value * column_blocks.value;
    for (int job = item.thread() / kWarp; job < jobs; job += kThreads / kWarp) {
      int rest = job;
      const int column_block = column_blocks.take(rest), place = slab_supergroups.take(rest);
      const int supergroup = slab * slab_supergroups.value + place;
      if (supergroup >= supergroups) continue;
      const int2* const warp_pixels = pixel_list + rest * kPixels;
      const int block = supergroup * column_blocks.value + column_block;
      const uint4* const lane_weights =
          weights + block * taps * steps.value * kAcross * kWarp + lane;
      unsigned windows[kFragments];
#pragma unroll
      for (int m = 0; m < kFragments; ++m) {
        windows[m] = shared_address(xs) + warp_pixels[m * kFragment + lane % 16].x +
                     place * steps.value * kStepBytes + lane / 16 * kVectorBytes;
      }
      Float4 sums[kFragments][kAcross][2] = {};
#pragma unroll 3
      for (int step = 0; step < step_count; ++step) {
        const int2 offsets = step_list[step];
        uint4 b[kAcross];
#pragma unroll
        for (int n = 0; n < kAcross; ++n)
          b[n] = __ldg(lane_weights + unsigned(offsets.y) + n * kWarp);
#pragma unroll
        for (int m = 0; m < kFragments; ++m) {
          const uint4 a = rounded<T>(load_blocks(windows[m] + offsets.x));
#pragma unroll
          for (int n = 0; n < kAcross; ++n) multiply<T>(sums[m][n], a, b[n]);
        }
      }
      // The sums are reordered by adding them to zero, which the compiler must emit as an
      // instruction. After a plain copy it would want the registers in both orders, and would
      // shuffle them inside the loop above.
      Float4 quads[kQuads];
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const Float4(&pair)[2] = sums[i / kAcross / 2][i % kAcross];
        const int half = i / kAcross % 2 * 2;
        quads[i] = {};
        add_product(quads[i], {pair[0][half], pair[0][half + 1], pair[1][half], pair[1][half + 1]},
                    {1, 1, 1, 1});
      }
      const int column = (block * 4 + lane % 4) * 4 * kAcross;
      if (column < output.columns) {
        const auto row = [&](int i) { return warp_pixels[lane / 4 + 8 * i].y; };
        if (repairs) direct.repair<kAcross>(quads, tiling.first_row(tile), column, row);
        output.finish<T, kAcross>(quads, tiling.first_row(tile), column, row);
      }
      __syncwarp();
    }
  }
};

// Where the kernel's sums go when they are still to be unfolded.
Contraction folded_sums(const Convolution& problem, const Folding& folding, Stream& stream) {
  const bool plain =
      problem.steps.empty() && !problem.accumulator.data && problem.result.type == problem.lhs.type;
  const DType type = plain ? problem.result.type : DType::kF32;
  Contraction sums;
  sums.lhs.type = problem.lhs.type;
  sums.result = {stream.workspace<Byte>(folding.folded_elements() * size_of(type)),
                 type,
                 {folding.folded_elements() / folding.folded_channels, folding.folded_channels}};
  return sums;
}

}  // namespace

Launch plan_narrow(const Convolution& problem) {
  const auto arrangement = arrange(problem);
  if (!arrangement) return {};
  const bool forward = problem.pass == Pass::kForward;
  const DType type = problem.lhs.type;
  const Supergroups supergroups = arrangement->supergroups;
  const Folding source = forward ? arrangement->x : arrangement->y;
  const Folding result = forward ? arrangement->y : arrangement->x;
  const Index supergroup_bytes =
      (forward ? supergroups.channels : supergroups.features) * size_of(type);
  const Index supergroup_columns = forward ? supergroups.features : supergroups.channels;
  const int across =
      supergroup_columns % (2 * kFragment) == 0 && result.folded_channels % 8 == 0 ? 2 : 1;

  Plan plan = {arrangement->tiling};
  OutputTiling& tiling = plan.tiling;
  plan.supergroups = supergroups.count, plan.taps = supergroups.taps();
  plan.slab_supergroups = supergroups_per_block(supergroups, supergroup_bytes),
  plan.slabs = ceil_div(supergroups.count, plan.slab_supergroups.value);
  plan.column_blocks = supergroup_columns / (across * kFragment),
  plan.steps = supergroup_bytes / kStepBytes;
  const Index slab_bytes = plan.slab_supergroups.value * supergroup_bytes,
              pitch = conflict_free_pitch(slab_bytes);
  const Index list_bytes = volume(tiling.taps()) * plan.steps.value * sizeof(int2);
  const Index jobs_across = plan.slab_supergroups.value * plan.column_blocks.value;
  const Index round = kPixels * ceil_div(kBlock / kWarp, jobs_across);
  const Footprint footprint = {.budget = spread_budget(problem, kBudget),
                               .source_bytes = pitch,
                               .output_bytes = sizeof(int2),
                               .fixed_bytes = list_bytes + kPixels * Index(sizeof(int2)),
                               .most_outputs = 512,
                               .output_step = round,
                               .output_work = jobs_across * across * (list_bytes / 4 + 32)};
  if (!tiling.fit_either(footprint)) return {};
  const Shape tile = tiling.tile_shape();
  plan.buffer =
      SharedBuffer(tiling.source_shape(tile), slab_bytes, pitch, kBlock, source.access(type));
  plan.slab_vectors = int(slab_bytes / kVectorBytes);
  plan.buffer.stagger_lines(tiling.axes[1].step, tile[2] * tiling.axes[2].step * pitch);
  plan.width = tile[2], plan.height = tile[1], plan.pixels = int(round_up(volume(tile), kPixels));
  plan.repairs = result.is_identity() && (supergroups.groups_each > 1 || !source.is_identity());
  plan.direct = Direct(problem);

  return [=, &problem](Stream& stream) mutable {
    plan.source = source.read(problem.lhs, stream);
    const Contraction sums =
        result.is_identity() ? Contraction{} : folded_sums(problem, result, stream);
    const Index fragments =
        Index{supergroups.count} * supergroup_columns / kFragment * plan.taps * plan.steps.value;
    auto* const packed = stream.workspace<unsigned>(fragments * 4 * kWarp);
    plan.weights = reinterpret_cast<const uint4*>(packed);
    const Index blocks = plan.tiling.count() * plan.slabs.value;
    const Index local_bytes = plan.buffer.bytes() + plan.pixels * sizeof(int2) + list_bytes;
    with_float(type, [&]<class T>(T) {
      stream.launch(
          PackWeights<T>{supergroups, reinterpret_cast<const T*>(problem.rhs.data), packed, across,
                         plan.steps, plan.taps, plan.column_blocks, forward},
          fragments);
      with_output(result.is_identity() ? problem : sums, stream, [&](const InlineEpilogue& output) {
        plan.output = output;
        if (across == 1) return stream.launch(Narrow<T, 1>{plan}, blocks, local_bytes);
        stream.launch(Narrow<T, 2>{plan}, blocks, local_bytes);
      });
    });
    if (!result.is_identity()) result.unfold(problem, sums.result, stream);
  };
}

}  // namespace xdnn::cuda
