// What the tensor-core depthwise kernels share. Along the last axis, a correlation is a product
// with a banded matrix of the taps (a Toeplitz matrix). The tensor cores need one channel at a time
// for that, so a block turns its tile into one plane for each channel, and each warp takes one.
//
// A tile has 16 pairs of neighbouring lines, each 32 outputs long. The first lines of the pairs are
// the rows of one fragment, and the second lines those of another. What a second line reads with
// one line of taps, the first reads with the next, so one load serves both. A kernel that is too
// large for one copy is cut into pieces.
#pragma once

#include <optional>

#include "cuda/kernels.h"
#include "cuda/shared/mma.h"

namespace xdnn::cuda {

inline constexpr int kOctet = 8;  // The values in a vector.
// A segment is 32 outputs of a line.
inline constexpr int kSegment = 32, kOctets = kSegment / kOctet;

// One channel of a tile in shared memory, as words of two neighbouring values. Even and odd lines
// are stored separately, so that lines two apart fall in different banks.
struct Plane {
  int lines, line_bytes, odd_lines;  // `odd_lines` is the offset at which those start.
  Divisor32 words;

  Plane() = default;
  Plane(Index lines, Index words, Index line_bytes)
      : lines(int(lines)),
        line_bytes(int(line_bytes)),
        odd_lines(int(ceil_div(lines, 2) * line_bytes)),
        words(words) {}

  XDNN_INLINE int bytes() const { return lines * line_bytes; }
  XDNN_DEVICE int line(int h) const { return (h >> 1) * line_bytes + (h & 1) * odd_lines; }
};

XDNN_DEVICE uint4 load_or_zeros(const uint4* address, bool wanted) {
  uint4 v = {};
  asm("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(address), "r"(int(wanted)));
  return v;
}

// The taps that one copy serves.
struct Piece {
  int depth, first_line, lines, first_tap, taps;
};

struct Planar {
  OutputTiling tiling;
  Plane source;
  // A slab is the channels of one block. A tile is `pairs` pairs of lines high, and `16 / pairs`
  // segments wide.
  Divisor32 slabs, pairs;
  Divisor32 line_pieces, tap_pieces;
  int pieces, piece_lines, piece_taps;
  int span;           // The octets of the source that one octet of outputs reads: 2, 3 or 5.
  int channel_bytes;  // Of shared memory.

  XDNN_DEVICE Piece piece(int index) const {
    const int tap = tap_pieces.take(index) * piece_taps,
              line = line_pieces.take(index) * piece_lines;
    return {index, line, min(piece_lines, tiling.axes[1].taps - line), tap,
            min(piece_taps, tiling.axes[2].taps - tap)};
  }

  // Where the first line of a pair starts in a plane.
  XDNN_DEVICE int pair_offset(const Plane& plane, int pair) const {
    const int line = pairs.take(pair);
    return line * plane.line_bytes + pair * kSegment * 2;
  }

  // The planes of one vector's channels are `kVectors` apart, which spreads a warp's stores over
  // the banks.
  template <int kVectors>
  XDNN_DEVICE int plane_offset(int channel) const {
    return (channel % kOctet * kVectors + channel / kOctet) * channel_bytes;
  }

  // Fills `plane` for all of the block's channels. Word i of a line gets position `first + i *
  // kStep` and the next one. Only `lines` by `width` positions from the piece's corner are read,
  // and the others become zero. Calls `inspect` with every vector that it loads.
  template <int kVectors, int kStep, class Inspect>
  XDNN_DEVICE void transpose(Byte* target, const Plane& plane, const Crop& crop, const Piece& piece,
                             int lines, int first, int width, Inspect inspect) const {
    constexpr int kBatch = kStep == 2 ? 3 : 1, kStride = kOctet * kWarp;
    const int vector = threadIdx.x % kVectors, tasks = plane.lines * plane.words.value;
    const unsigned z = crop.start[0] + piece.depth * crop.step[0];
    if (z >= unsigned(crop.size[0]) || vector >= crop.vectors) lines = 0;
    const auto* const image = pinned(reinterpret_cast<const uint4*>(crop.first_channel) + vector);
    const int top = crop.start[1] + piece.first_line * crop.step[1];
    const int left = crop.start[2] + piece.first_tap * crop.step[2];
    target += vector * channel_bytes;
#pragma unroll 1
    for (int task = threadIdx.x / kVectors; task < tasks; task += kBatch * kStride) {
      uint4 pixels[kBatch][2];
      int offsets[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        int h = task + b * kStride;
        const int word = plane.words.take(h);
        offsets[b] = h < plane.lines ? plane.line(h) + 4 * word : -1;
        const unsigned y = top + h * crop.step[1], w = first + word * kStep,
                       x = left + w * crop.step[2];
        const bool line_inside = h < lines && y < unsigned(crop.size[1]);
        const unsigned at = ((z * crop.size[1] + y) * crop.size[2] + x) * crop.pixel_vectors;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const bool inside = line_inside & (w + i < unsigned(width)) &
                              (x + i * crop.step[2] < unsigned(crop.size[2]));
          pixels[b][i] =
              load_or_zeros(image + (at + i * crop.step[2] * crop.pixel_vectors), inside);
        }
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (offsets[b] < 0) break;
        const auto& [low, high] = pixels[b];
        inspect(low), inspect(high);
        const unsigned words[2][4] = {{low.x, low.y, low.z, low.w},
                                      {high.x, high.y, high.z, high.w}};
#pragma unroll
        for (int c = 0; c < kOctet; ++c) {
          *reinterpret_cast<unsigned*>(target + offsets[b] + c * kVectors * channel_bytes) =
              __byte_perm(words[0][c / 2], words[1][c / 2], c % 2 ? 0x7632 : 0x5410);
        }
      }
    }
  }

  template <int kVectors, class Inspect>
  XDNN_DEVICE void transpose_source(Byte* target, const Images& array, const OutputTile& tile,
                                    int first_vector, const Piece& piece, Inspect inspect) const {
    transpose<kVectors, 2>(target, source, tiling.source(array, tile, first_vector), piece,
                           tile.axes[1].outputs + piece.lines - 1, 0,
                           tile.axes[2].outputs + piece.taps - 1, inspect);
  }

  // A plane for the tile's outputs and a halo.
  Plane make_plane(Index extra_lines, Index extra_width) const;

  // Gives each channel at least `bytes`, and a block two vectors of channels if `room` holds them.
  // Returns the count of vectors.
  int divide_memory(const Convolution& problem, Index bytes, Index room);
};

// Nothing unless the problem is depthwise, in 16-bit floats, of stride 1, and has so many taps that
// the tensor cores win. `most_lines(span)` limits a piece.
std::optional<Planar> make_planar(const Convolution& problem, int (*most_lines)(int span));

template <class Visit>
void with_planar(DType type, int span, int vectors, Visit visit) {
  const auto with_vectors = [&](auto x, auto octets) {
    vectors == 1 ? visit(x, octets, Constant<1>{}) : visit(x, octets, Constant<2>{});
  };
  const auto with_span = [&](auto x) {
    span == 2   ? with_vectors(x, Constant<2>{})
    : span == 3 ? with_vectors(x, Constant<3>{})
                : with_vectors(x, Constant<5>{});
  };
  type == DType::kBF16 ? with_span(BFloat16{}) : with_span(Float16{});
}

}  // namespace xdnn::cuda
