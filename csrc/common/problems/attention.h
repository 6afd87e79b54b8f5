// Scaled dot-product attention, forward or backward.
#pragma once

#include "common/problems/problem.h"

namespace xdnn {

// For query i and key j at one position on the batch axes:
//   score  = allowed ? scale * (query[i] . key[j]) + bias[i, j] : fill
//   weight = exp(score - largest[i]) / total[i] * keep[i, j] * keep_scale
//   output[i] = sum over j of weight * value[j]
// A score is allowed if the mask says so, i - left <= j <= i + right, i is below the query length
// and j below the key length. `largest` is a query's largest score, and `total` its sum of
// exp(score - largest).
//
// The forward result is the output, and the backward result the gradient of the queries. There are
// no steps. Float arrays are f32, bf16 or f16.
struct Attention : Problem {
  bool backward = false;
  int length_axis = 0;
  float scale = 1, fill = 0, keep_scale = 1;
  Index left = 0, right = 0;
  bool bias_after_mask = false;  // Then the bias is added to the fill too.

  // These have one rank, with the length at `length_axis` and the depth last. The other axes are
  // the batch axes. Key and value agree on them, and have size 1 or the queries' size.
  Array query, key, value;
  // Optional. [batch axes, queries, keys] and [batch axes], where any axis may have size 1.
  Array bias, mask, keep, query_lengths, key_lengths;

  // The forward pass writes these, and the backward pass reads them. The statistics are f32, and
  // have `largest` and `total` in place of the depth.
  Array output, statistics;
  // Optional, in bf16: what an output of 16 bits lost in rounding. Without it, that rounding would
  // spoil the gradients where the values have a large mean.
  Array remainder;

  // Backward. Each is like the array that it is the gradient of, but dbias is f32, and optional. If
  // dbias has only one query or one key, it has all of the batch.
  Array doutput, dkey, dvalue, dbias;

  Index queries() const { return query.shape[length_axis]; }
  Index keys() const { return key.shape[length_axis]; }
  Index depth() const { return query.shape.back(); }
  Index value_depth() const { return value.shape.back(); }

  // The sizes of the batch axes of an array that has a length and a depth.
  Dimensions batch_of(const Array& array) const {
    Dimensions sizes(array.shape.begin(), array.shape.end() - 1);
    sizes.erase(sizes.begin() + length_axis, sizes.begin() + length_axis + 1);
    return sizes;
  }
};

}  // namespace xdnn
