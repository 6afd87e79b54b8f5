// A convolution with few channels, rearranged to fill the tensor cores' 16 by 16 products.
//
// Neighbouring groups join in a unit: one dense convolution, whose weights are zero between groups.
// An x with very few channels is folded: each block of `stride` pixels becomes one pixel with all
// their channels, which leaves a convolution of stride 1 with fewer taps. If y has very few too,
// both fold further along the last axis, in a weight gradient or under fast_math.
#pragma once

#include <optional>

#include "cuda/kernels.h"
#include "cuda/shared/direct.h"
#include "cuda/shared/mma.h"

namespace xdnn::cuda {

// Position p of a folded array holds positions `p * factor - shift + r`, for each r below `factor`.
// Its channels are `[r..., channel]`, with zeros up to a whole chunk. So without factors, folding
// only aligns pixels.
struct Folding {
  Divisor32 size[kSpatialAxes], folded_size[kSpatialAxes], factor[kSpatialAxes];
  int shift[kSpatialAxes];
  Divisor32 channels;
  int folded_channels;
  Index images;

  XDNN_INLINE bool has_factors() const {
    return factor[0].value * factor[1].value * factor[2].value > 1;
  }
  bool is_identity() const { return folded_channels == channels.value && !has_factors(); }
  Index folded_elements() const {
    return images * folded_size[0].value * folded_size[1].value * folded_size[2].value *
           folded_channels;
  }

  // The array itself, or a folded copy in scratch memory.
  Images read(const Array& array, Stream& stream) const;

  // Finishes the problem's result from its folded sums, which have the result's type or are f32.
  void unfold(const Convolution& problem, const Array& sums, Stream& stream) const;
};

struct Units {
  int count, channels, features;  // Each has multiples of 16.
  int groups_each, groups;
  Divisor32 place_channels, place_features;  // Of one pixel before folding.
  Divisor32 group_channels, group_features;
  Divisor32 factor[kSpatialAxes], kernel[kSpatialAxes];  // Of x, and of the folded convolution.
  int plain_kernel[kSpatialAxes];
  int copies, copy_step;  // The factor of y: each of its places has the weights, so many taps on.

  XDNN_INLINE int taps() const { return kernel[0].value * kernel[1].value * kernel[2].value; }

  struct Weight {
    int index;  // In w, or -1 for one of the added zeros.
    int copy;
  };

  // From the lowest digit up, `channel` is a channel, a group and a place in the folded pixel, and
  // `feature` is a feature, a group and a copy.
  XDNN_DEVICE Weight weight(int unit, int tap, int channel, int feature) const {
    int place = channel, copy = feature;
    int group = place_channels.take(place), own_feature = place_features.take(copy);
    int index = group_channels.take(group), stride = group_channels.value;
    bool real = group == group_features.quotient(own_feature) &&
                unit * groups_each + group < groups && copy < copies;
#pragma unroll
    for (int i = kSpatialAxes - 1; i >= 0; stride *= plain_kernel[i--]) {
      const int plain_tap = kernel[i].take(tap) * factor[i].value + factor[i].take(place) -
                            (i == kSpatialAxes - 1 ? copy * copy_step : 0);
      real &= unsigned(plain_tap) < unsigned(plain_kernel[i]);
      index += plain_tap * stride;
    }
    index = (index * groups + unit * groups_each) * group_features.value + own_feature;
    return {real && place == 0 && tap == 0 ? index : -1, copy};
  }
};

struct Arrangement {
  Units units;
  Folding x, y;
  Tiling tiling;  // Of the folded convolution.
};

// Nothing if a unit would have more channels than a tile can hold, or if f32 must not become TF32.
std::optional<Arrangement> arrange(const Convolution& problem);

// How many neighbouring units a block takes, so that it reads whole lines of the cache.
inline Index units_per_block(const Units& units, Index unit_bytes) {
  return even_piece(units.count, 128 / unit_bytes);
}

}  // namespace xdnn::cuda
