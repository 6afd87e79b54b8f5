// A depthwise convolution with many taps, or its data gradient, on tensor cores.
#include "cuda/shared/direct.h"
#include "cuda/shared/output.h"
#include "cuda/toeplitz/planes.h"

namespace xdnn::cuda {
namespace {

constexpr int kSumBytes = 2 * kFragment * kSegment * sizeof(float);

struct Plan : Planar {
  // Word i of a line holds the taps i - 7 and i - 6. Any fragment of the banded matrix is made of
  // such words.
  Plane band;
  Images x, w;
  InlineEpilogue output;
  Direct direct;
};

template <class T, int kSpan, int kVectors>
struct Toeplitz : Plan {
  static constexpr int kThreads = kVectors * kOctet * kWarp, kResident = kVectors == 1 ? 3 : 2;
  static constexpr int kReadOctets = kOctets + kSpan - 1;
  using Sums = Float4[kOctets];

  // Adds what the source's octets `first` and `first + 1` give to each octet of outputs.
  XDNN_DEVICE static void add_octets(Sums& sums, int first, uint4 a,
                                     const unsigned (&taps)[kSpan]) {
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      const int j = first - n;
      if (j >= 0 && j + 1 < kSpan)
        multiply<T>(sums[n], a, taps[j], taps[j + 1]);
      else if (j == kSpan - 1)
        multiply_half<T>(sums[n], a.x, a.y, taps[j]);
      else if (j == -1)
        multiply_half<T>(sums[n], a.z, a.w, taps[0]);
    }
  }

  XDNN_DEVICE void accumulate(Sums (&sums)[2], const Byte* channel_memory, int lines) const {
    const int lane = threadIdx.x % kWarp;
    const unsigned rows =
        shared_address(channel_memory) + pair_offset(source, lane % 16) + lane / 16 * kVectorBytes;
    const Byte* const words =
        channel_memory + source.bytes() + 4 * (lane % 4 * 2 - lane / 4 + kOctet - 1);
    unsigned taps[kSpan] = {}, previous[kSpan];
    const auto add_line = [&](int line, bool upper, bool lower) {
#pragma unroll
      for (int j = 0; j < kSpan; ++j) {
        previous[j] = taps[j];
        if (upper) taps[j] = reinterpret_cast<const unsigned*>(words + band.line(line))[j * kOctet];
      }
#pragma unroll
      for (int first = 0; first < kReadOctets; first += 2) {
        const unsigned address = rows + source.line(line) + first * kVectorBytes;
        const uint4 a = first + 1 < kReadOctets ? load_blocks(address) : load_two_blocks(address);
        if (upper) add_octets(sums[0], first, a, taps);
        if (lower) add_octets(sums[1], first, a, previous);
      }
    };
    add_line(0, true, false);
#pragma unroll 2
    for (int line = 1; line < lines; ++line) add_line(line, true, true);
    add_line(lines, false, true);
  }

  // Where a sum lies in its channel's memory. The octets are permuted so that four neighbouring
  // lines fall in different banks.
  XDNN_DEVICE static int sum_offset(int line, int w) {
    return 4 * (line * kSegment + (w ^ line % 4 * kOctet));
  }

  // A thread finishes one vector of channels at one position of four lines.
  XDNN_DEVICE void finish(const Byte* memory, const OutputTile& tile, int first_vector) const {
    const int vector = threadIdx.x % kVectors, w = threadIdx.x / kVectors % kSegment;
    const int column = (first_vector + vector) * kOctet;
    if (column >= output.columns) return;
    Float4 quads[8];
    int rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int line = threadIdx.x / (kVectors * kSegment) + 8 * i;
      int segment = line % kFragment;
      const int h = 2 * pairs.take(segment) + i / 2, at = segment * kSegment + w;
      rows[i] =
          h < tile.axes[1].outputs && at < tile.axes[2].outputs ? tiling.row(tile, 0, h, at) : -1;
#pragma unroll
      for (int c = 0; c < kOctet; ++c) {
        quads[2 * i + c / 4][c % 4] = *reinterpret_cast<const float*>(
            memory + (c * kVectors + vector) * channel_bytes + sum_offset(line, w));
      }
    }
    const auto row = [&](int i) {
      return i < 2 ? (i ? rows[1] : rows[0]) : (i == 2 ? rows[2] : rows[3]);
    };
    direct.repair<2>(quads, tiling.first_row(tile), column, row);
    output.finish<T, 2>(quads, tiling.first_row(tile), column, row);
  }

  XDNN_DEVICE void operator()(Item item) const {
    int index = int(item.group());
    const int first_vector = slabs.take(index) * kVectors, lane = item.thread() % kWarp;
    const OutputTile tile = tiling.tile(index);
    if (tile.is_empty()) return;
    Byte* const memory = item.local<Byte>();
    Byte* const channel_memory = memory + plane_offset<kVectors>(item.thread() / kWarp);
    const auto ignore = [](uint4) {};
    const auto stage = [&](const Piece& taps) {
      transpose_source<kVectors>(memory, x, tile, first_vector, taps, ignore);
      transpose<kVectors, 1>(memory + source.bytes(), band, tiling.weights(w, tile, first_vector),
                             taps, taps.lines, 1 - kOctet, taps.taps, ignore);
      item.barrier();
    };
    stage(piece(0));
    Sums sums[2] = {};
    for (int i = 0;;) {
      accumulate(sums, channel_memory, piece(i).lines);
      if (kVectors > 1 || ++i == pieces) break;
      item.barrier();
      stage(piece(i));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      const int part = i / kOctets, n = i % kOctets;
      const Float4& v = sums[part / 2][n];
      *reinterpret_cast<float2*>(channel_memory +
                                 sum_offset(8 * part + lane / 4, n * kOctet + lane % 4 * 2)) = {
          v[part % 2 * 2], v[part % 2 * 2 + 1]};
    }
    item.barrier();
    finish(memory, tile, first_vector);
  }
};

}  // namespace

Launch plan_toeplitz(const Convolution& problem) {
  // An output's position decides which taps one instruction sums, so equal windows would give
  // results that differ in their last bits.
  if (!problem.fast_math) return {};
  const auto planar = make_planar(problem, [](int) { return 16; });
  if (!planar) return {};
  Plan plan = {*planar};
  const Index words = (plan.span + 1) * kOctet;
  plan.band = Plane(plan.piece_lines, words, 4 * words);
  // Two vectors leave no registers for keeping the sums while another piece is copied.
  const int vectors =
      plan.divide_memory(problem, larger(plan.source.bytes() + plan.band.bytes(), kSumBytes),
                         plan.pieces == 1 ? kMaxLocalBytes : 0);
  const DType type = problem.lhs.type;
  plan.x = Images(problem.lhs.data, problem.groups, type);
  plan.w = Images(problem.rhs.data, problem.groups, type);
  plan.direct = Direct(problem);
  return [=, &problem](Stream& stream) mutable {
    with_output(problem, stream, [&](const InlineEpilogue& output) {
      plan.output = output;
      with_planar(type, plan.span, vectors, [&](auto x, auto span, auto count) {
        stream.launch(Toeplitz<decltype(x), span(), count()>{plan},
                      plan.tiling.count() * plan.slabs.value,
                      vectors * kOctet * plan.channel_bytes);
      });
    });
  };
}

}  // namespace xdnn::cuda
