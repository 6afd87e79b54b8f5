// What the sliding kernels for grouped layers share. A warp has 16 neighbouring channels, which are
// whole groups, of eight different parts. A lane reads four of those channels for one part, and
// they are a tensor core's operand just as they arrive: only the weights follow their order. Groups
// of 32 channels are shared by several warps.
#pragma once

#include "cuda/shared/mma.h"
#include "cuda/sliding/passes.h"

namespace xdnn::cuda {

inline constexpr int kWarpParts = 8;

// Of a warp's channels, the one at index `i` of the lanes' first words, or of their second words.
XDNN_DEVICE int channel_in_words(int i, int word) { return i / 2 * 4 + word * 2 + i % 2; }

// The lines of the source that a step needs.
template <int kLines, int kLength, class Word = uint2>
struct Window {
  Word at[kLines][kLength];

  // Drops the first `kCount` lines, and adds `change(word)` for each that the reader has fetched.
  template <class Shape, int kCount, class Change>
  XDNN_DEVICE void push(const LineReader<Shape, kLength, kCount>& reader, Change change) {
#pragma unroll
    for (int i = 0; i < kLines * kLength; ++i) {
      const int line = i / kLength + kCount, column = i % kLength;
      at[i / kLength][column] =
          line < kLines ? at[line][column] : change(reader.word(line - kLines, column));
    }
  }
};

// What `plan(shape)` gives for the problem's `SlidingShape`, if there is one.
template <class Plan>
Launch with_group_shape(const Convolution& problem, Plan plan) {
  const bool is_wide = problem.channels == 2 * kFragment;
  if (problem.channels % 4 != 0 || (kFragment % problem.channels != 0 && !is_wide) ||
      problem.groups * problem.channels < kFragment)
    return {};
  const auto with_type = [&]<class T>(T) {
    using Plain = SlidingShape<T, 3, 1, 4, 8, 2>;
    using Strided = SlidingShape<T, 3, 2, 4, 4, 2>;
    return Plain::fits(problem)                 ? plan(Plain{})
           : Strided::fits(problem) && !is_wide ? plan(Strided{})
                                                : Launch{};
  };
  const DType type = problem.lhs.type;
  return type == DType::kBF16  ? with_type(BFloat16{})
         : type == DType::kF16 ? with_type(Float16{})
                               : Launch{};
}

}  // namespace xdnn::cuda
