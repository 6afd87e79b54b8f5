// How a block of the kernels for few channels copies its tile of a folded array.
#pragma once

#include "cuda/shared/tiling.h"

namespace xdnn::cuda {

inline constexpr int kWordBytes = 4;

struct FoldedImages {
  // The folded array. If `folds`, that exists nowhere: its data is the plain array's, and a block
  // takes each word from its place there.
  Images images;
  bool folds;
  // As in `Folding`, but the last axis counts words, so its factor is a run of contiguous words.
  Divisor32 factor[kSpatialAxes];
  int size[kSpatialAxes], shift[kSpatialAxes], last_step;

  // Starts the copy of a crop of `images`, which is of this image and from this vector on. If
  // `folds`, the buffer must have accesses of one word.
  template <int kThreads>
  XDNN_DEVICE void copy(Byte* target, const SharedBuffer& buffer, const Crop& crop, int image,
                        int first_vector) const {
    if (!folds) return cuda::copy<kThreads>(target, buffer, crop);
    const int lanes = 1 << buffer.lane_bits, first_line = threadIdx.x >> buffer.lane_bits;
    const int lines = kThreads >> buffer.lane_bits;
    const auto* const words = reinterpret_cast<const unsigned*>(images.data) +
                              Index{image} * (size[0] * size[1] * size[2]);
    const auto base = unsigned(__cvta_generic_to_shared(target));
    for (int i = threadIdx.x & (lanes - 1); i < buffer.size[2] * buffer.vectors.value; i += lanes) {
      int w = i;
      const int word = buffer.vectors.take(w);
      int plane = first_vector * (kVectorBytes / kWordBytes) + word;
      const unsigned x =
          (crop.start[2] + w * crop.step[2]) * last_step - shift[2] + factor[2].take(plane);
      const int top = crop.start[1] * factor[1].value - shift[1] + factor[1].take(plane);
      const bool inside = x < unsigned(size[2]) && plane < factor[0].value;
#pragma unroll 1
      for (int d = 0; d < buffer.size[0]; ++d) {
        const unsigned z = (crop.start[0] + d * crop.step[0]) * factor[0].value - shift[0] + plane;
        const unsigned height = inside && z < unsigned(size[0]) ? size[1] : 0;
        const unsigned corner = z * size[1] * size[2] + x;
        const unsigned to = base + d * buffer.pitch[0] + w * buffer.pitch[2] + word * kWordBytes;
#pragma unroll 2
        for (int h = first_line; h < buffer.size[1]; h += lines) {
          const unsigned y = top + h * (crop.step[1] * factor[1].value);
          copy_or_clear<kWordBytes>(to + h * buffer.pitch[1], words + (corner + y * size[2]),
                                    y < height);
        }
      }
    }
  }
};

}  // namespace xdnn::cuda
