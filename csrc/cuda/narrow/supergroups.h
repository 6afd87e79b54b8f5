// A convolution with few channels, rearranged to fill the tensor cores' 16 by 16 products.
//
// Neighbouring groups are joined into a supergroup: one dense convolution, whose weights are zero
// between different groups.
//
// An x with very few channels is folded: each block of `stride` pixels becomes one pixel with all
// their channels, which leaves a convolution of stride 1 with fewer taps. Each of the original
// pixels is a "place" in the folded one. If y has very few channels too, both fold further along
// the last axis, in a weight gradient or under fast_math.
#pragma once

#include <optional>

#include "cuda/kernels.h"
#include "cuda/narrow/folded_images.h"
#include "cuda/shared/direct.h"
#include "cuda/shared/mma.h"

namespace xdnn::cuda {

// Position p of a folded array holds positions `p * factor - shift + r`, for each r below `factor`.
// Its channels are `[r..., channel]`, with zeros up to a whole vector. So without factors, folding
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

  // Whether no word of the array is split, so that a block can fold its own tile as it copies it.
  bool keeps_words(DType type) const;

  // The size of the accesses with which a block copies its tile.
  int access(DType type) const {
    return !is_identity() && keeps_words(type) ? kWordBytes : kVectorBytes;
  }

  // The array itself, or else a folded copy in the workspace.
  FoldedImages read(const Array& array, Stream& stream) const;

  // Finishes the problem's result from its folded sums, which have the result's type or are f32.
  void unfold(const Convolution& problem, const Array& sums, Stream& stream) const;
};

struct Supergroups {
  int count, channels, features;  // Channels and features are multiples of 16.
  int groups_each, groups;
  Divisor32 place_channels, place_features;  // Of one pixel before folding.
  Divisor32 group_channels, group_features;
  Divisor32 factor[kSpatialAxes], kernel[kSpatialAxes];  // Of x, and of the folded convolution.
  int plain_kernel[kSpatialAxes];
  // y is folded by `copies`. Each of its places has a copy of the weights, shifted by `copy_step`
  // taps from the one before.
  int copies, copy_step;
  int lead;  // Zero taps before the kernel on the last axis, which align x's folds with its words.

  XDNN_INLINE int taps() const { return kernel[0].value * kernel[1].value * kernel[2].value; }

  struct Weight {
    int index;  // In w, or -1 for one of the added zeros.
    int copy;
  };

  // Finds the weight at a tap of the folded convolution. `channel` counts through the channels of a
  // group, then the groups, then the places of x. `feature` counts through the features of a group,
  // then the groups, then the copies.
  XDNN_DEVICE Weight weight(int supergroup, int tap, int channel, int feature) const {
    int place = channel, copy = feature;
    int group = place_channels.take(place), place_feature = place_features.take(copy);
    int index = group_channels.take(group), stride = group_channels.value;
    bool real = group == group_features.quotient(place_feature) &&
                supergroup * groups_each + group < groups && copy < copies;
#pragma unroll
    for (int i = kSpatialAxes - 1; i >= 0; stride *= plain_kernel[i--]) {
      const int plain_tap = kernel[i].take(tap) * factor[i].value + factor[i].take(place) -
                            (i == kSpatialAxes - 1 ? copy * copy_step + lead : 0);
      real &= unsigned(plain_tap) < unsigned(plain_kernel[i]);
      index += plain_tap * stride;
    }
    index = (index * groups + supergroup * groups_each) * group_features.value + place_feature;
    return {real && place == 0 && tap == 0 ? index : -1, copy};
  }
};

struct Arrangement {
  Supergroups supergroups;
  Folding x, y;
  OutputTiling tiling;  // Of the folded convolution.
};

// Nothing if a supergroup would have more channels than a tile can hold, or if f32 must not become
// TF32.
std::optional<Arrangement> arrange(const Convolution& problem);

// How many neighbouring supergroups a block takes, so that it reads whole lines of the cache.
inline Index supergroups_per_block(const Supergroups& supergroups, Index supergroup_bytes) {
  return even_piece(supergroups.count, 128 / supergroup_bytes);
}

}  // namespace xdnn::cuda
