// Where attention's arrays lie, as its kernels see them.
//
// The batch axes are of two kinds. A *head* is a position on those that the keys have. Its
// *members* share its keys, and a *row* is one query of one member. Members vary fastest, so that a
// tile of rows spans few queries, and a causal mask hides whole tiles.
#pragma once

#include "common/problems/attention.h"
#include "gpu/device/floats.h"
#include "gpu/device/offset_map.h"

namespace xdnn::gpu::attention {

// The first two offsets count vectors of the depth, and so serve every array like the query or key.
enum Offset { kQuery, kKey, kBias, kMask, kKeep, kQueryLength, kKeyLength, kOffsets };

using BatchMap = OffsetMap<kOffsets>;
using BatchAxes = std::vector<BatchMap::Axis>;

// From one vector of the depth to the next along an axis.
inline Index vector_stride(const Array& array, int axis) {
  Index stride = array.shape[axis] != 1;
  for (int inner = axis + 1; inner + 1 < array.rank(); ++inner) stride *= array.shape[inner];
  return stride;
}

// Those batch axes on which `sizes` has 1, or else the others.
inline BatchAxes batch_axes(const Attention& p, const Dimensions& sizes, bool ones) {
  BatchAxes axes;
  for (int i = 0; i + 2 < p.query.rank(); ++i) {
    const int axis = i + (i >= p.length_axis);
    if ((sizes[i] == 1) != ones) continue;
    axes.push_back(
        {p.query.shape[axis],
         {vector_stride(p.query, axis), vector_stride(p.key, axis), p.bias.stride(i),
          p.mask.stride(i), p.keep.stride(i), p.query_lengths.stride(i), p.key_lengths.stride(i)}});
  }
  return axes;
}

// Of an array that broadcasts to the scores.
struct ScoreStrides {
  Index query, key;

  explicit ScoreStrides(const Array& array)
      : query(array.data ? array.stride(array.rank() - 2) : 0),
        key(array.data ? array.stride(array.rank() - 1) : 0) {}
};

struct Layout {
  Layout(const Attention& p, const BatchAxes& head_axes, const BatchAxes& member_axes,
         Stream& stream)
      : heads(head_axes, stream),
        members(member_axes, stream),
        member_count(members.count()),
        rows(members.count() * p.queries()),
        keys(p.keys()),
        depth(p.depth()),
        value_depth(p.value_depth()),
        query_stride(vector_stride(p.query, p.length_axis)),
        key_stride(vector_stride(p.key, p.length_axis)),
        query(p.query, depth),
        key(p.key, depth),
        value(p.value, value_depth),
        bias(p.bias, keys),
        mask(p.mask.data),
        keep(p.keep.data),
        bias_strides(p.bias),
        mask_strides(p.mask),
        keep_strides(p.keep),
        query_lengths(reinterpret_cast<const std::int32_t*>(p.query_lengths.data)),
        key_lengths(reinterpret_cast<const std::int32_t*>(p.key_lengths.data)),
        left(p.left),
        right(p.right),
        scale(p.scale),
        fill(p.fill),
        keep_scale(p.keep_scale),
        bias_after_mask(p.bias_after_mask) {}

  Layout(const Attention& p, Stream& stream)
      : Layout(p, batch_axes(p, p.batch_of(p.key), false), batch_axes(p, p.batch_of(p.key), true),
               stream) {}

  BatchMap heads, members;
  Divisor64 member_count;
  Index rows, keys, depth, value_depth;
  Index query_stride, key_stride;
  FloatArray query, key, value, bias;
  const Byte *mask, *keep;
  ScoreStrides bias_strides, mask_strides, keep_strides;
  const std::int32_t *query_lengths, *key_lengths;
  Index left, right;
  float scale, fill, keep_scale;
  bool bias_after_mask;
};

}  // namespace xdnn::gpu::attention
