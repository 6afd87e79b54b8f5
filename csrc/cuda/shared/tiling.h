// The geometry that all tuned kernels share: a block copies what one tile of outputs reads into
// shared memory, with zeros for the padding, and computes from there.
//
// Along each axis the outputs fall into interleaved phases, within which neighbouring taps read
// neighbouring positions of the copy. That removes dilation, and the holes of a strided data
// gradient, so a kernel sees only a plain strided correlation.
#pragma once

#include <array>

#include "common/problems/convolution.h"
#include "gpu/device/numbers.h"

namespace xdnn::cuda {

using namespace gpu;

inline constexpr int kChunkBytes = 16;  // What a thread copies at once.
inline constexpr int kBankBytes = 128;  // Shared memory's banks repeat after these.
inline constexpr int kMaxStride = 8;
inline constexpr int kWarp = 32;

// Divides a number below 2^31 by a multiplication (Granlund and Montgomery, 1994).
struct Divisor32 {
  int value = 1;
  unsigned multiplier = 1, shift = 0;

  Divisor32() = default;
  Divisor32(Index divisor) : value(int(divisor)) {
    while (Index{1} << shift < divisor) ++shift;
    multiplier = unsigned((((Index{1} << shift) - divisor) << 32) / divisor + 1);
  }

  XDNN_DEVICE int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }

  // Removes the lowest digit of `n` in this base, and returns it.
  XDNN_DEVICE int take(int& n) const {
    const int rest = quotient(n), digit = n - rest * value;
    n = rest;
    return digit;
  }
};

// One axis of a tile. Its output j and tap t meet position `j * step + t` of the copy.
struct TileAxis {
  int outputs;         // Can be 0 or less at the end of a short phase.
  int result, source;  // The positions of the first output, and of the copy's start.
  int taps, first_tap;
};

// How one axis is cut. A phase is a remainder modulo a data gradient's stride, and a shift within
// the dilation.
struct AxisTiling {
  int source_size, result_size, kernel;
  int outputs, taps;  // The most that a phase has.
  int tile;           // Outputs.
  int step, source_step, tap_step, shift_step;
  Divisor32 remainders, shifts, phases, tiles;
  struct {
    int source, taps, first_tap;
  } first[kMaxStride];

  XDNN_DEVICE TileAxis take(int& index) const {
    const int phase = phases.take(index), output = tiles.take(index) * tile;
    int shift = phase;
    const auto own = first[remainders.take(shift)];
    const int length = phases.quotient(result_size - phase + phases.value - 1);
    return {min(tile, length - output), phase + output * phases.value,
            own.source + shift * shift_step + output * step * source_step, own.taps, own.first_tap};
  }
};

struct Tile {
  TileAxis axes[kSpatialAxes];
  int image;

  XDNN_DEVICE bool is_empty() const {
    return axes[0].outputs <= 0 || axes[1].outputs <= 0 || axes[2].outputs <= 0;
  }
};

using Shape = std::array<Index, kSpatialAxes>;

// A block of pixels in shared memory, each with some chunks of channels.
struct Box {
  int size[kSpatialAxes], pitch[kSpatialAxes];  // Pitches are in bytes.
  Divisor32 chunks;
  int lane_bits;  // 2^lane_bits threads copy a line together.

  Box() = default;
  Box(Shape size, Index pixel_bytes, Index pixel_pitch, int threads);

  XDNN_INLINE int bytes() const { return size[0] * pitch[0]; }

  // Pads the lines until those `step` apart lie `distance` bytes apart in the banks, if they can.
  void stagger_lines(int step, Index distance);
};

// The part of a channels-last image that a box receives. What lies outside the image is zero.
struct Region {
  const Byte* first_channel;
  int pixel_chunks, chunks;  // Of the image, and how many of them there are from `first_channel`.
  int size[kSpatialAxes], start[kSpatialAxes], step[kSpatialAxes];
};

// Starts the copy. `await_copies` ends it.
template <int kThreads>
XDNN_DEVICE void copy(Byte* target, const Box& box, const Region& region) {
  const int lanes = 1 << box.lane_bits, first_line = threadIdx.x >> box.lane_bits;
  const int lines = kThreads >> box.lane_bits;
  const unsigned line_chunks = region.size[2] * region.pixel_chunks;
  const auto base = unsigned(__cvta_generic_to_shared(target));
  for (int i = threadIdx.x & (lanes - 1); i < box.size[2] * box.chunks.value; i += lanes) {
    int w = i;
    const int chunk = box.chunks.take(w);
    const unsigned x = region.start[2] + w * region.step[2];
    const bool column_inside = x < unsigned(region.size[2]) && chunk < region.chunks;
#pragma unroll 1
    for (int d = 0; d < box.size[0]; ++d) {
      const unsigned z = region.start[0] + d * region.step[0];
      const unsigned height = column_inside && z < unsigned(region.size[0]) ? region.size[1] : 0;
      const unsigned top = z * region.size[1] * line_chunks + x * region.pixel_chunks + chunk;
      const unsigned to = base + d * box.pitch[0] + w * box.pitch[2] + chunk * kChunkBytes;
#pragma unroll 2
      for (int h = first_line; h < box.size[1]; h += lines) {
        const unsigned y = region.start[1] + h * region.step[1];
        const auto* from =
            reinterpret_cast<const uint4*>(region.first_channel) + (top + y * line_chunks);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + h * box.pitch[1]),
                     "l"(from), "r"(y < height ? kChunkBytes : 0));
      }
    }
  }
}

XDNN_DEVICE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// An array `[images, spatial..., channels]`, whose pixels are whole chunks.
struct Images {
  const Byte* data;
  int pixel_chunks;

  Images() = default;
  Images(const Byte* data, Index channels, DType type)
      : data(data), pixel_chunks(int(channels * size_of(type) / kChunkBytes)) {}

  // `axis(i)` gives the image's size, and the region's start and step.
  template <class Axis>
  XDNN_DEVICE Region region(int image, int first_chunk, Axis axis) const {
    const int3 d = axis(0), h = axis(1), w = axis(2);
    const Index pixels_before = Index{image} * (d.x * h.x * w.x);
    return {data + (pixels_before * pixel_chunks + first_chunk) * kChunkBytes,
            pixel_chunks,
            pixel_chunks - first_chunk,
            {d.x, h.x, w.x},
            {d.y, h.y, w.y},
            {d.z, h.z, w.z}};
  }
};

// What a tile costs in shared memory, and so which tiles fit.
struct Footprint {
  Index budget;
  Index source_bytes, output_bytes = 0;  // For each pixel.
  Index fixed_bytes = 0;
  Index width_step = 1;  // Divides the tile's width.
  Index most_outputs = INT32_MAX;
  // Outputs are computed `output_step` at a time, each in the time of copying `output_work` bytes.
  Index output_step = 1, output_work = 0;
};

// A weight gradient has the forward pass's tiles, so its "result" is y.
struct Tiling {
  AxisTiling walks[kSpatialAxes];
  Index images;

  Tiling() = default;
  explicit Tiling(const Convolution& problem);

  // Whether positions and counts stay within the kernels' 32 bits, and strides within the table.
  static bool can_hold(const Convolution& problem);

  // Sets the tile that copies the fewest bytes in all, and returns those; infinity if none fits.
  double fit(const Footprint& footprint);

  // The same within the budget, or else within all the shared memory. Returns whether a tile fits.
  bool fit_either(Footprint footprint);

  Index count() const;
  Shape tile_shape() const { return {walks[0].tile, walks[1].tile, walks[2].tile}; }
  Shape taps() const { return {walks[0].taps, walks[1].taps, walks[2].taps}; }
  Shape source_shape(Shape tile) const;

  XDNN_DEVICE Tile tile(int index) const {
    const TileAxis w = walks[2].take(index), h = walks[1].take(index), d = walks[0].take(index);
    return {{d, h, w}, index};
  }

  XDNN_DEVICE Region source(const Images& array, const Tile& tile, int first_chunk) const {
    return array.region(tile.image, first_chunk, [&](int i) {
      return int3{walks[i].source_size, tile.axes[i].source, walks[i].source_step};
    });
  }

  XDNN_DEVICE Region outputs(const Images& array, const Tile& tile, int first_chunk) const {
    return array.region(tile.image, first_chunk, [&](int i) {
      return int3{walks[i].result_size, tile.axes[i].result, walks[i].phases.value};
    });
  }

  XDNN_DEVICE Region weights(const Images& array, const Tile& tile, int first_chunk) const {
    return array.region(0, first_chunk, [&](int i) {
      return int3{walks[i].kernel, tile.axes[i].first_tap, walks[i].tap_step};
    });
  }

  XDNN_DEVICE Index first_row(const Tile& tile) const {
    return Index{tile.image} * (walks[0].result_size * walks[1].result_size * walks[2].result_size);
  }

  // The result's row for an output of the tile, counted from `first_row`.
  XDNN_DEVICE int row(const Tile& tile, int d, int h, int w) const {
    const auto at = [&](int i, int j) { return tile.axes[i].result + j * walks[i].phases.value; };
    return (at(0, d) * walks[1].result_size + at(1, h)) * walks[2].result_size + at(2, w);
  }
};

inline Index volume(Shape shape) { return shape[0] * shape[1] * shape[2]; }

// Smaller tiles for a problem that would otherwise leave multiprocessors without one.
Index spread_budget(const Convolution& problem, Index budget);

}  // namespace xdnn::cuda
