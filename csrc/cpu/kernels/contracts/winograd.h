// The contract between Winograd's loops and its transforms, which are compiled for each instruction
// set.
//
// F(m, 3) takes m + 2 inputs and 3 taps to m + 2 points each, multiplies point by point, and takes
// the products to m outputs. On two axes each count is squared, and the last axis runs fastest. A
// transform works on many channels at once: each value and each point is a row of channels.
#pragma once

#include "cpu/kernels/contracts/views.h"

namespace xdnn::cpu {

inline constexpr int kWinogradTaps = 3, kSmallestWinogradTile = 2, kLargestWinogradTile = 4;
inline constexpr int kMaxWinogradOutputs = kLargestWinogradTile * kLargestWinogradTile;

// Reads `count` channels from `first` on. Writes f32, in whole vectors.
using ToPoints = void (*)(const Byte* const* values, Index first, Index count, Rows points);
// Reads and writes f32, in whole vectors. Returns true only if all `count` channels came out
// finite.
using FromPoints = bool (*)(Rows points, Index count, Byte* const* values);

struct Transforms {
  ToPoints inputs, taps;
  FromPoints outputs;
  // The transposes of the last two, for the weight gradient.
  FromPoints tap_gradients;
  ToPoints output_gradients;
};

// For F(size, 3) on one or two axes. `inputs` and `output_gradients` read `type`, which is f32,
// bf16 or f16; `taps` reads f32.
using FindTransforms = Transforms(Index size, Index rank, DType type);

}  // namespace xdnn::cpu
