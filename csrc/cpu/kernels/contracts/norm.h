// The contract of the row kernels of layer norm and RMS norm.
#pragma once

#include "common/post_ops.h"
#include "cpu/kernels/contracts/views.h"

namespace xdnn::cpu {

inline constexpr Index kMaxBlockRows = 64;

// The activations that `normalize` can apply itself, if the result has x's type.
inline constexpr Op kNormActivations[] = {Op::kRelu, Op::kSilu, Op::kGelu, Op::kGeluErf};

// Rows of contiguous f32, bf16 or f16.
struct FloatRows : Rows {
  DType type;

  XDNN_INLINE FloatRows at(Index row, Index column) const {
    return {{data ? data + row * stride + column * size_of(type) : nullptr, stride}, type};
  }
};

// The statistics of each row of a block. A row's values depend on that row alone.
struct alignas(kMaxVectorBytes) Moments {
  // The mean is the sum of these two: one f32 is too coarse if the mean is far above the spread.
  float mean[kMaxBlockRows], mean_rest[kMaxBlockRows];
  float variance[kMaxBlockRows];
  // Only in the backward pass: the means of g = dy * scale, and of g * (x - mean).
  float gradient_mean[kMaxBlockRows], covariance[kMaxBlockRows];
};

// Up to kMaxBlockRows rows, or the same columns of each. The kernels work on two vectors at a time,
// so every row here must have room for that many values, even if `columns` is smaller.
struct NormBlock {
  Index rows, columns;
  bool centred;  // If not, `mean`, `mean_rest` and `gradient_mean` are 0.
  float epsilon, epsilon_outside;
  FloatRows x, dy;  // dy has no data in the forward pass.
  // In f32, all with the scale's stride. Row m of the block goes with their row `m % period`.
  Rows scale;
  Byte *bias, *dscale, *dbias;
  Index period;
  FloatRows result;
  // Whether the result is stored past the caches. Its rows must then be whole, aligned cache lines.
  bool non_temporal;
  const Op* activation;  // Null, or one of kNormActivations.
  FloatRows addend;      // If it has data, it is added to dx. It has the result's type.
  // Addresses to prefetch, which need not exist: the next block's x, its residual or dy, and its
  // addend. The rows are `next_stride` elements apart.
  std::uintptr_t next_x, next_second, next_addend;
  Index next_stride;
  bool only_measured;  // Then `measure` prefetches, which is otherwise left to the other kernels.
};

struct NormKernels {
  // sum = a + b, rounded to the type that all three have. It touches only `count` values of each.
  void (*add)(Byte* sum, const Byte* a, const Byte* b, DType type, Index count);
  // Sums in f32, so the loops pass long rows in pieces.
  void (*measure)(const NormBlock&, Moments&);
  // result = activation((x - mean) * r * scale + bias)
  void (*normalize)(const NormBlock&, const Moments&);
  // result = dx + addend, in x's type or f32. Adds each row's terms to dscale and dbias, in order.
  void (*differentiate)(const NormBlock&, const Moments&);
  // Makes this thread's non-temporal stores visible to the others.
  void (*fence)();
};

}  // namespace xdnn::cpu
