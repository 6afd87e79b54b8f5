// The geometry that all tuned kernels share: a block copies what one tile of outputs reads into
// shared memory, with zeros for the padding, and computes from there.
//
// Along each axis the outputs fall into interleaved phases, within which neighbouring taps read
// neighbouring positions of the copy. That removes dilation, and the holes of a strided data
// gradient, so a kernel sees only a plain strided correlation.
#pragma once

#include <array>
#include <numeric>

#include "common/problems/convolution.h"
#include "gpu/device/divisor.h"
#include "gpu/device/numbers.h"

namespace xdnn::cuda {

using namespace gpu;

inline constexpr int kVectorBytes = 16;  // What a thread copies in one access.
inline constexpr int kBankBytes = 128;   // Shared memory's banks repeat after these.
inline constexpr int kMaxStride = 8;
inline constexpr int kWarp = 32;

// One axis of a tile. Output j reads, with tap t, position `j * step + t` of the copy.
struct TileAxis {
  int outputs;         // Can be 0 or less at the end of a short phase.
  int result, source;  // The positions of the first output, and of the copy's start.
  int taps, first_tap;
};

// How one axis is cut into tiles. A phase is a pair: a remainder modulo a data gradient's stride,
// and a shift within the dilation.
struct AxisTiling {
  int source_size, result_size, kernel;
  int outputs, taps;  // In the phase that has the most.
  int tile;           // The outputs in a tile.
  int step, source_step, tap_step, shift_step;
  Divisor32 remainders, shifts, phases, tiles;
  struct {
    int source, taps, first_tap;
  } first[kMaxStride];

  XDNN_DEVICE TileAxis take(int& index) const {
    const int phase = phases.take(index), output = tiles.take(index) * tile;
    int shift = phase;
    const auto start = first[remainders.take(shift)];
    const int length = phases.quotient(result_size - phase + phases.value - 1);
    return {min(tile, length - output), phase + output * phases.value,
            start.source + shift * shift_step + output * step * source_step, start.taps,
            start.first_tap};
  }
};

struct OutputTile {
  TileAxis axes[kSpatialAxes];
  int image;

  XDNN_DEVICE bool is_empty() const {
    return axes[0].outputs <= 0 || axes[1].outputs <= 0 || axes[2].outputs <= 0;
  }
};

using Shape = std::array<Index, kSpatialAxes>;

// The widest access that pixels of this size allow. Only the plain depthwise kernels take pixels
// that are not whole vectors, and what is counted in vectors below is then counted in these.
inline int access_bytes(Index pixel_bytes) { return int(std::gcd(pixel_bytes, kVectorBytes)); }

// A block of pixels in shared memory, each with some vectors of channels.
struct SharedBuffer {
  int size[kSpatialAxes], pitch[kSpatialAxes];  // Pitches are in bytes.
  Divisor32 vectors;
  int lane_bits;  // 2^lane_bits threads copy a line together.

  SharedBuffer() = default;
  SharedBuffer(Shape size, Index pixel_bytes, Index pixel_pitch, int threads,
               int access = kVectorBytes);

  XDNN_INLINE int bytes() const { return size[0] * pitch[0]; }

  // Pads the lines so that two that are `step` lines apart lie `distance` bytes apart in the banks,
  // if some padding does that.
  void stagger_lines(int step, Index distance);
};

// The part of a channels-last image that a buffer receives. What lies outside the image is zero.
struct Crop {
  const Byte* first_channel;
  // The vectors in a pixel of the image, and those of them from `first_channel` on.
  int pixel_vectors, vectors;
  int size[kSpatialAxes], start[kSpatialAxes], step[kSpatialAxes];
};

// Starts one access, to an address in shared memory. `await_copies` ends it.
template <int kBytes>
XDNN_DEVICE void copy_or_clear(unsigned to, const void* from, bool copies) {
  const int bytes = copies ? kBytes : 0;
  if constexpr (kBytes == kVectorBytes)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(bytes),
                 "n"(kBytes));
}

// Starts the copy. `await_copies` ends it.
template <int kThreads, int kAccess = kVectorBytes>
XDNN_DEVICE void copy(Byte* target, const SharedBuffer& buffer, const Crop& crop) {
  const int lanes = 1 << buffer.lane_bits, first_line = threadIdx.x >> buffer.lane_bits;
  const int lines = kThreads >> buffer.lane_bits;
  const unsigned line_vectors = crop.size[2] * crop.pixel_vectors;
  const auto base = unsigned(__cvta_generic_to_shared(target));
  for (int i = threadIdx.x & (lanes - 1); i < buffer.size[2] * buffer.vectors.value; i += lanes) {
    int w = i;
    const int vector = buffer.vectors.take(w);
    const unsigned x = crop.start[2] + w * crop.step[2];
    const bool column_inside = x < unsigned(crop.size[2]) && vector < crop.vectors;
#pragma unroll 1
    for (int d = 0; d < buffer.size[0]; ++d) {
      const unsigned z = crop.start[0] + d * crop.step[0];
      const unsigned height = column_inside && z < unsigned(crop.size[0]) ? crop.size[1] : 0;
      const unsigned top = z * crop.size[1] * line_vectors + x * crop.pixel_vectors + vector;
      const unsigned to = base + d * buffer.pitch[0] + w * buffer.pitch[2] + vector * kAccess;
#pragma unroll 2
      for (int h = first_line; h < buffer.size[1]; h += lines) {
        const unsigned y = crop.start[1] + h * crop.step[1];
        const Byte* const from = crop.first_channel + Index{top + y * line_vectors} * kAccess;
        copy_or_clear<kAccess>(to + h * buffer.pitch[1], from, y < height);
      }
    }
  }
}

XDNN_DEVICE void await_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// An array `[images, spatial..., channels]`.
struct Images {
  const Byte* data;
  int access, pixel_vectors;

  Images() = default;
  Images(const Byte* data, Index channels, DType type)
      : data(data),
        access(access_bytes(channels * size_of(type))),
        pixel_vectors(int(channels * size_of(type) / access)) {}

  // `axis(i)` gives the image's size, and the crop's start and step.
  template <class Axis>
  XDNN_DEVICE Crop crop(int image, int first_vector, Axis axis) const {
    const int3 d = axis(0), h = axis(1), w = axis(2);
    const Index pixels_before = Index{image} * (d.x * h.x * w.x);
    return {data + (pixels_before * pixel_vectors + first_vector) * access,
            pixel_vectors,
            pixel_vectors - first_vector,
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
struct OutputTiling {
  AxisTiling axes[kSpatialAxes];
  Index images;

  OutputTiling() = default;
  explicit OutputTiling(const Convolution& problem);

  // Whether positions and counts stay within the kernels' 32 bits, and strides within the table.
  static bool can_hold(const Convolution& problem);

  // Chooses the tile that copies the fewest bytes in all. Returns that cost, or infinity if no tile
  // fits.
  double fit(const Footprint& footprint);

  // Like `fit`, but may use all the shared memory if that costs much less. Returns whether a tile
  // fits.
  bool fit_either(Footprint footprint);

  Index count() const;
  Shape tile_shape() const { return {axes[0].tile, axes[1].tile, axes[2].tile}; }
  Shape taps() const { return {axes[0].taps, axes[1].taps, axes[2].taps}; }
  Shape source_shape(Shape tile) const;

  XDNN_DEVICE OutputTile tile(int index) const {
    const TileAxis w = axes[2].take(index), h = axes[1].take(index), d = axes[0].take(index);
    return {{d, h, w}, index};
  }

  XDNN_DEVICE Crop source(const Images& array, const OutputTile& tile, int first_vector) const {
    return array.crop(tile.image, first_vector, [&](int i) {
      return int3{axes[i].source_size, tile.axes[i].source, axes[i].source_step};
    });
  }

  XDNN_DEVICE Crop outputs(const Images& array, const OutputTile& tile, int first_vector) const {
    return array.crop(tile.image, first_vector, [&](int i) {
      return int3{axes[i].result_size, tile.axes[i].result, axes[i].phases.value};
    });
  }

  XDNN_DEVICE Crop weights(const Images& array, const OutputTile& tile, int first_vector) const {
    return array.crop(0, first_vector, [&](int i) {
      return int3{axes[i].kernel, tile.axes[i].first_tap, axes[i].tap_step};
    });
  }

  XDNN_DEVICE Index first_row(const OutputTile& tile) const {
    return Index{tile.image} * (axes[0].result_size * axes[1].result_size * axes[2].result_size);
  }

  // The result's row for an output of the tile, counted from `first_row`.
  XDNN_DEVICE int row(const OutputTile& tile, int d, int h, int w) const {
    const auto at = [&](int i, int j) { return tile.axes[i].result + j * axes[i].phases.value; };
    return (at(0, d) * axes[1].result_size + at(1, h)) * axes[2].result_size + at(2, w);
  }
};

inline Index volume(Shape shape) { return shape[0] * shape[1] * shape[2]; }

// Lowers the budget of a small problem, so that it has enough tiles for all multiprocessors.
Index spread_budget(const Convolution& problem, Index budget);

}  // namespace xdnn::cuda
