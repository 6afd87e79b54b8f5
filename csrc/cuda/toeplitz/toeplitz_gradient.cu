// The weight gradient of a depthwise convolution with many taps, on tensor cores. Summed over the
// lines, the products of every position of x with every position of y form a matrix, and a tap's
// gradient is the sum of one of its diagonals. A block has one piece of the kernel.
#include "cuda/shared/partial_sums.h"
#include "cuda/toeplitz/planes.h"

namespace xdnn::cuda {
namespace {

// As many lines of taps as registers hold.
XDNN_INLINE constexpr int most_lines(int span) { return span == 5 ? 6 : 7; }
constexpr int resident_blocks(int span, int vectors) {
  return span > 2 ? 2 / vectors : vectors == 1 ? 3 : 2;
}

struct Plan : Planar {
  Plane slopes;
  Images x, y;
  Divisor32 piece_count;
  int tiles, shares, channels;
  float* parts;
};

template <class T, int kSpan, int kVectors>
struct ToeplitzGradient : Plan {
  static constexpr int kThreads = kVectors * kOctet * kWarp,
                       kResident = resident_blocks(kSpan, kVectors);
  static constexpr int kLines = most_lines(kSpan), kDown = (kSpan + 1) / 2,
                       kReadOctets = kOctets + kSpan - 1;
  using Sums = Float4[kLines][kDown];

  XDNN_DEVICE void accumulate(Sums& sums, const Byte* channel_memory, int lines) const {
    const int lane = threadIdx.x % kWarp, half = lane / 16 * kVectorBytes;
    const unsigned xs = shared_address(channel_memory) +
                        pair_offset(source, lane % 8 + lane / 16 * 8) + lane / 8 % 2 * kVectorBytes;
    const unsigned ys =
        shared_address(channel_memory) + source.bytes() + pair_offset(slopes, lane % 16) + half;
    uint2 y[2][kOctets];
#pragma unroll
    for (int i = 0; i < 2 * kOctets; i += 2) {
      const uint4 v =
          load_transposed_blocks(ys + slopes.line(i / kOctets) + i % kOctets * kVectorBytes);
      y[i / kOctets][i % kOctets] = {v.x, v.y}, y[i / kOctets][i % kOctets + 1] = {v.z, v.w};
    }
#pragma unroll
    for (int line = 0; line <= kLines; ++line) {
      if (line > lines) break;
      uint2 x[kReadOctets + 1] = {};
#pragma unroll
      for (int i = 0; i < kReadOctets; i += 2) {
        const unsigned address = xs + source.line(line) + i * kVectorBytes;
        // An octet past the plane's end only reaches diagonals that no tap has.
        const uint4 v = load_transposed_blocks(address);
        x[i] = {v.x, v.z}, x[i + 1] = {v.y, v.w};
      }
#pragma unroll
      for (int i = 0; i < kOctets * kDown; ++i) {
        const int n = i / kDown, m = i % kDown;
        const uint4 a = {x[n + 2 * m].x, x[n + 2 * m + 1].x, x[n + 2 * m].y, x[n + 2 * m + 1].y};
        if (line < kLines && line < lines) multiply<T>(sums[line][m], a, y[0][n].x, y[0][n].y);
        if (line > 0) multiply<T>(sums[line - 1][m], a, y[1][n].x, y[1][n].y);
      }
    }
  }

  // The slow path, for a tile in which x is not finite. On tensor cores, the zeros past the edge of
  // y would spread NaN to other taps. Each lane takes one tap, until its sum is NaN.
  XDNN_DEVICE void accumulate_exactly(float* totals, const Byte* channel_memory,
                                      const OutputTile& tile, const Piece& taps) const {
    const int tap = threadIdx.x % kWarp;
#pragma unroll 1
    for (int line = 0; line < taps.lines && tap < taps.taps; ++line) {
      float sum = totals[line * kWarp];
#pragma unroll 1
      for (int h = 0; h < tile.axes[1].outputs && !isnan(sum); ++h) {
        const auto* x = reinterpret_cast<const T*>(channel_memory + source.line(h + line)) + tap;
        const auto* y =
            reinterpret_cast<const T*>(channel_memory + source.bytes() + slopes.line(h));
#pragma unroll 1
        for (int w = 0; w < tile.axes[2].outputs; ++w) sum = fmaf(widen(x[w]), widen(y[w]), sum);
      }
      totals[line * kWarp] = sum;
    }
  }

  XDNN_DEVICE void operator()(Item item) const {
    int share = int(item.group());
    const int first_vector = slabs.take(share) * kVectors, lane = item.thread() % kWarp;
    const Piece taps = piece(piece_count.take(share));
    Byte* const memory = item.local<Byte>();
    Byte* const channel_memory = memory + plane_offset<kVectors>(item.thread() / kWarp);
    float* const totals =
        reinterpret_cast<float*>(channel_memory + source.bytes() + slopes.bytes()) + lane;
    for (int line = 0; line < taps.lines; ++line) totals[line * kWarp] = 0;

    Sums sums = {};
    for (int index = share; index < tiles; index += shares) {
      const OutputTile tile = tiling.tile(index);
      if (tile.is_empty()) continue;
      // Adding 1 to the exponent of an infinity or a NaN carries into the sign bit.
      constexpr unsigned kExponentOne = std::is_same_v<T, BFloat16> ? 0x00800080 : 0x04000400,
                         kSigns = 0x80008000;
      unsigned carries = 0;
      transpose_source<kVectors>(memory, x, tile, first_vector, taps, [&](uint4 v) {
        for (const unsigned word : {v.x, v.y, v.z, v.w})
          carries |= (word & (kSigns - kExponentOne)) + kExponentOne;
      });
      transpose<kVectors, 2>(memory + source.bytes(), slopes, tiling.outputs(y, tile, first_vector),
                             {}, tile.axes[1].outputs, 0, tile.axes[2].outputs, [](uint4) {});
      if (__syncthreads_or(carries & kSigns))
        accumulate_exactly(totals, channel_memory, tile, taps);
      else
        accumulate(sums, channel_memory, taps.lines);
      item.barrier();
    }

    const AxisTiling(&axes)[kSpatialAxes] = tiling.axes;
    const int channel = first_vector * kOctet + item.thread() / kWarp;
    const Index first_line =
        (Index{share} * axes[0].kernel + taps.depth) * axes[1].kernel + taps.first_line;
    auto* const matrix = reinterpret_cast<float*>(channel_memory);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      if (line >= taps.lines || channel >= channels) break;
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i)
        reinterpret_cast<float2*>(matrix)[i * kWarp + lane] = {sums[line][i / 2][i % 2 * 2],
                                                               sums[line][i / 2][i % 2 * 2 + 1]};
      __syncwarp();
      if (lane < taps.taps) {
        float total = totals[line * kWarp];
        for (int n = 0; n < kOctet; ++n) total += matrix[(lane + n) * kOctet + n];
        parts[((first_line + line) * axes[2].kernel + taps.first_tap + lane) * channels + channel] =
            total;
      }
      __syncwarp();
    }
  }
};

}  // namespace

Launch plan_toeplitz_gradient(const Convolution& problem) {
  const auto planar = make_planar(problem, most_lines);
  if (!planar) return {};
  Plan plan = {*planar};
  plan.slopes = plan.make_plane(0, 0);
  const Index total_bytes = plan.piece_lines * kWarp * sizeof(float);
  const Index bytes = plan.source.bytes() + plan.slopes.bytes() + total_bytes;
  const int vectors = plan.divide_memory(problem, bytes, plan.span == 2 ? kMaxLocalBytes : 0);
  const DType type = problem.lhs.type;
  plan.x = Images(problem.lhs.data, problem.groups, type);
  plan.y = Images(problem.rhs.data, problem.groups, type);
  plan.piece_count = plan.pieces, plan.tiles = int(plan.tiling.count()),
  plan.channels = int(problem.groups);
  return [=, &problem](Stream& stream) mutable {
    const Index blocks = Index{plan.slabs.value} * plan.pieces,
                local_bytes = vectors * kOctet * plan.channel_bytes;
    const PartialSums sums(problem, stream, plan.tiles, blocks, resident_blocks(plan.span, vectors),
                           local_bytes);
    plan.shares = sums.shares(), plan.parts = sums.data();
    with_planar(type, plan.span, vectors, [&](auto x, auto span, auto count) {
      stream.launch(ToeplitzGradient<decltype(x), span(), count()>{plan}, blocks * plan.shares,
                    local_bytes);
    });
    sums.add_up();
  };
}

}  // namespace xdnn::cuda
