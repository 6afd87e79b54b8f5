// What the sliding kernels share. A thread takes a few channels of a strip of columns, and moves
// down a band of the image one step at a time. The weights and the lines in use stay in registers,
// so it needs neither shared memory nor barriers, and reads each line once. Neighbouring threads
// have neighbouring channels, which joins their accesses.
#pragma once

#include <cmath>

#include "cuda/kernels.h"
#include "cuda/shared/tiling.h"
#include "cuda/sliding/accesses.h"

namespace xdnn::cuda {

inline constexpr int kSlidingBlock = 128;
inline constexpr int kSectorBytes = 32;  // The least that a cache fetches.

// The sizes that a kernel is compiled for: those of a square filter, then a thread's channels and
// its positions of y, and the blocks that share a multiprocessor.
template <class Type, int kTapCount, int kStrideLength, int kChannelCount, int kStripLength,
          int kBlocks>
struct SlidingShape {
  using T = Type;
  using Values = Pack<float, kChannelCount>;
  static constexpr int kTaps = kTapCount, kStride = kStrideLength, kChannels = kChannelCount,
                       kStrip = kStripLength, kResident = kBlocks;
  static constexpr int kBytes = kChannels * sizeof(T);
  // The steps during which a line of y is in use.
  static constexpr int kSteps = int(ceil_div(kTaps, kStride));

  static bool fits(const Convolution& problem) {
    const auto& [depth, height, width] = problem.axes;
    const auto is_ours = [](const SpatialAxis& axis) {
      return axis.kernel == kTaps && axis.stride == kStride && axis.dilation == 1;
    };
    return depth.input * depth.kernel * depth.output == 1 && depth.padding == 0 &&
           is_ours(height) && is_ours(width) && problem.channels == problem.features &&
           problem.groups * problem.channels % kChannels == 0;
  }
};

// An array `[images, height, width, channels]`.
struct Lines {
  const Byte* data;
  int height, width, channels;

  Lines() = default;
  Lines(const Array& array, const Convolution& problem, bool is_x)
      : data(array.data),
        height(int(is_x ? problem.axes[1].input : problem.axes[1].output)),
        width(int(is_x ? problem.axes[2].input : problem.axes[2].output)),
        channels(int(problem.groups * problem.channels)) {}

  template <class T>
  XDNN_DEVICE const T* at(int image, int line, int column, int channel) const {
    const Index pixel = (Index{image} * height + line) * width + column;
    return reinterpret_cast<const T*>(data) + pixel * channels + channel;
  }
};

// Bit i says whether position `first + i` lies within `size`.
template <int kLength>
XDNN_DEVICE unsigned inside_bits(int first, int size) {
  return (1u << min(max(size - first, 0), kLength)) - (1u << min(max(-first, 0), kLength));
}

// Reads `kLength` neighbouring pixels of `kLines` lines at a time, down an image. `fetch` only
// starts the loads, so that they overlap the arithmetic on the lines before.
template <class Shape, int kLength, int kLines = 1>
class LineReader {
 public:
  using T = typename Shape::T;
  using Word = std::conditional_t<Shape::kBytes == 16, uint4,
                                  std::conditional_t<Shape::kBytes == 8, uint2, unsigned>>;

  // The first `fetch` reads from line `top` on. What lies outside the image is zero.
  XDNN_DEVICE LineReader(const Lines& array, int image, int top, int left, int channel)
      : array_(array),
        next_(array.at<T>(image, top, left, channel)),
        line_(top),
        inside_(inside_bits<kLength>(left, array.width)) {
    const int own = channel / Shape::kChannels % kSharers;
    announced_ = inside_ >> own & 1 ? own * array.channels : -1;
  }

  // Lines from `end` on, which is not negative, count as outside. Unless `kClears`, the words of
  // such lines stay as they were.
  template <bool kClears = true>
  XDNN_DEVICE void fetch(int end) {
#pragma unroll
    for (int s = 0; s < kLines; ++s, ++line_, next_ += array_.width * array_.channels) {
      const unsigned mask = masks_[s] = pinned(unsigned(line_) < unsigned(end) ? int(inside_) : 0);
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (kClears) words_[s][i] = {};
        load_if<Shape::kBytes>(mask & 1 << i, words_[s][i], along(next_, array_.channels, i));
      }
    }
  }

  // Asks the L2 cache for the first line of a later `fetch`. The threads whose channels
  // share a sector ask for different pixels.
  XDNN_DEVICE void announce(int fetches_ahead, int end) const {
    const int down = fetches_ahead * kLines;
    prefetch_if(announced_ >= 0 && unsigned(line_ + down) < unsigned(end),
                along(next_, down * array_.width * array_.channels + announced_, 1));
  }

  // Replaces each word that the last `fetch` read by `function(word)`, and all others by zero.
  template <class Function>
  XDNN_DEVICE void change(Function function) {
#pragma unroll
    for (int i = 0; i < kLines * kLength; ++i) {
      Word& word = words_[i / kLength][i % kLength];
      const Word changed = pinned(int(function(word)));  // Or else each would get a branch.
      word = masks_[i / kLength] >> i % kLength & 1 ? changed : 0;
    }
  }

  // What the last `fetch` read.
  XDNN_DEVICE Word word(int line, int i) const { return words_[line][i]; }

  // The compiler is made to convert a word at once, since it would otherwise copy it to make room
  // for the next.
  XDNN_DEVICE typename Shape::Values values(int line, int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return {__uint_as_float(word(line, i))};
    } else if constexpr (Shape::kChannels == 1) {
      return {pinned(widen_pair<T>(word(line, i)).x)};
    } else {
      const float2 pair = widen_pair<T>(word(line, i));
      return {pinned(pair.x), pinned(pair.y)};
    }
  }

 private:
  static constexpr int kSharers = kSectorBytes / Shape::kBytes;
  const Lines& array_;
  const T* next_;
  int line_, announced_;
  unsigned inside_, masks_[kLines];
  Word words_[kLines][kLength] = {};
};

// One strip of one band. `left`, `begin` and `end` count positions of y.
struct Part {
  int image, left, begin, end;
};

// How the images are cut into parts.
struct Parts {
  Divisor32 strips, bands;
  int first = 0, last = 0, band = 0, count = 0;

  // Cuts the steps from `first` to before `last` into bands, each of which costs `extra` more.
  // A part occupies `threads` threads. Returns whether there is a part, and all can be counted.
  template <class Shape>
  bool cut(Index images, Index width, Index extra, double threads) {
    // Plans are made without a device, so this is a typical count.
    constexpr double kMultiprocessors = 132;
    // Blocks run in waves, and a thin wave is no quicker than one that just hides memory's latency.
    constexpr double kWave = Shape::kResident, kThinnest = kWave > 3 ? kWave - 1.5 : 2;
    const Index steps = last - first;
    if (steps <= 0) return false;
    strips = ceil_div(width, Shape::kStrip);
    const double band_blocks = double(images) * strips.value * threads / kSlidingBlock;
    double least = INFINITY;
    for (Index trial = 1; trial <= steps; trial += 1 + trial / 8) {
      const Index length = ceil_div(steps, trial);
      const double blocks =
          std::ceil(band_blocks * double(ceil_div(steps, length)) / kMultiprocessors);
      const double rest = std::fmod(blocks, kWave);
      const double cost = double(length + extra) *
                          (rest > 0 && rest < kThinnest ? blocks - rest + kThinnest : blocks);
      if (cost < least) least = cost, band = int(length);
    }
    bands = ceil_div(steps, band);
    count = int(images * strips.value * bands.value);
    return band_blocks * bands.value * kSlidingBlock < 0x1p30;
  }

  template <class Shape>
  XDNN_DEVICE Part at(int index) const {
    const int left = strips.take(index) * Shape::kStrip, begin = first + bands.take(index) * band;
    return {index, left, begin, min(begin + band, last)};
  }
};

}  // namespace xdnn::cuda
