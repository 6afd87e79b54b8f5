// A convolution with few channels, rearranged to fill the tensor cores' 16 by 16 products.
//
// Neighbouring groups are joined into a supergroup: one dense convolution, whose weights are zero
// between different groups.
//
// An x with very few channels is folded: each block of `stride` pixels becomes one pixel with all
// their channels, which leaves a convolution of stride 1 with fewer taps. Each of the original
// pixels is a "place" in the folded one. If y has very few channels too, both fold further along
// the last axis, in a weight gradient or under fast_math. Where a whole line of taps then fits into
// one step of the sum, the folds overlap, and each holds all that an output reads of a line.
#pragma once

#include <optional>

#include "cuda/kernels.h"
#include "cuda/narrow/folded_images.h"
#include "cuda/shared/direct.h"
#include "cuda/shared/mma.h"

namespace xdnn::cuda {

// Position p of a folded array holds positions `p * factor - shift + r`, for each r below `factor`.
// Its channels are `[r..., channel]`, with zeros up to a whole vector. So without factors, folding
// only aligns pixels. Along the last axis, `last_step` stands for the first `factor`.
struct Folding {
  Divisor32 size[kSpatialAxes], folded_size[kSpatialAxes], factor[kSpatialAxes];
  int shift[kSpatialAxes], last_step;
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

  // A channel at a tap of the folded convolution. `index` is that of its first weight in w.
  struct Row {
    int index, last_tap, group;  // The group is -1 if all its weights are added zeros.
  };

  struct Column {
    int index, copy, group;  // Here that group is -2.
  };

  // `channel` counts through the channels of a group, then the groups, then the places of x.
  XDNN_DEVICE Row row(int supergroup, int tap, int channel) const {
    int place = channel, group = place_channels.take(place), last_tap = 0;
    int index = group_channels.take(group), stride = group_channels.value;
    bool real = supergroup * groups_each + group < groups;
#pragma unroll
    for (int i = kSpatialAxes - 1; i >= 0; stride *= plain_kernel[i--]) {
      int plain_tap = kernel[i].take(tap) * factor[i].value + factor[i].take(place);
      if (i == kSpatialAxes - 1)
        last_tap = plain_tap -= lead;
      else
        real &= plain_tap < plain_kernel[i];
      index += plain_tap * stride;
    }
    return {(index * groups + supergroup * groups_each) * group_features.value, last_tap,
            real && place == 0 && tap == 0 ? group : -1};
  }

  // `feature` counts through the features of a group, then the groups, then the copies.
  XDNN_DEVICE Column column(int feature) const {
    const int own = place_features.take(feature), copy = feature;
    return {own - copy * copy_step * group_channels.value * groups * group_features.value, copy,
            copy < copies ? group_features.quotient(own) : -2};
  }

  // The index in w, or -1 for one of the added zeros.
  XDNN_DEVICE int weight(Row row, Column column) const {
    const unsigned tap = row.last_tap - column.copy * copy_step;
    const bool real = row.group == column.group && tap < unsigned(plain_kernel[kSpatialAxes - 1]);
    return real ? row.index + column.index : -1;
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
