// How the tuned kernels finish their sums. The common steps run on all of a thread's values at
// once, in registers. For any other chain a kernel writes f32 sums, and gpu::finish does the rest.
#pragma once

#include <functional>

#include "common/problems/contraction.h"
#include "cuda/shared/quads.h"

namespace xdnn::cuda {

// X(op): the steps that a kernel has code for, besides a residual. See common/fast_steps.h.
#define XDNN_INLINE_ACTIVATIONS(X) X(kRelu) X(kRelu6) X(kSilu) X(kGelu) X(kHardSwish) X(kLeakyRelu)
#define XDNN_INLINE_ARITHMETIC(X) X(kAdd) X(kSub) X(kMul) X(kDiv)

struct QuickMath : Math {
  static XDNN_INLINE float exp(float x) { return exp2f(x * 1.442695041f); }
};

// One value for each column or one for all, in f32 or the factors' type.
struct ColumnValues {
  const Byte* data;
  bool wide, shared;

  template <class T, int kChannels>
  XDNN_DEVICE Pack<float, kChannels> at(int column) const {
    const auto* const floats = reinterpret_cast<const float*>(data);
    const auto* const values = reinterpret_cast<const T*>(data);
    if (shared) return repeated<kChannels>(wide ? *floats : widen(*values));
    return wide ? read_channels<kChannels>(floats + column)
                : read_channels<kChannels>(values + column);
  }
};

struct InlineStep {
  Op op;
  ColumnValues operand;  // For kSum it is the residual's scale. Without data, it is 1.
  const Byte* residual;  // For kSum. It has the result's layout.
};

struct InlineEpilogue {
  static constexpr int kMostSteps = 6;
  Byte* result;  // In the factors' type, or null.
  float* sums;   // Before the steps, or null.
  int columns, step_count;
  InlineStep steps[kMostSteps];

  // `v` holds `kWidth` neighbouring packs of each of several rows, from `column` on. Row i is
  // `first_row + row(i)`, or none if `row(i)` is negative.
  template <class T, int kWidth, int kChannels, int kCount, class Row>
  XDNN_DEVICE void finish(Pack<float, kChannels> (&v)[kCount], Index first_row, int column,
                          Row row) const {
    const Index first = first_row * columns + column;
    const auto write = [&](auto* array) {
      auto* const corner = pinned(array + first);
#pragma unroll
      for (int i = 0; i < kCount; i += kWidth) {
        const int row_offset = row(i / kWidth);
        if (row_offset >= 0) write_packs<kWidth>(corner + unsigned(row_offset * columns), v + i);
      }
    };
    if (sums) write(sums);
#pragma unroll 1
    for (int s = 0; s < step_count; ++s) {
      const InlineStep& step = steps[s];
      const int first_column = pinned(column);
      Pack<float, kChannels> a[kWidth];
#pragma unroll
      for (int j = 0; j < kWidth; ++j)
        a[j] = step.operand.data ? step.operand.at<T, kChannels>(first_column + kChannels * j)
                                 : repeated<kChannels>(1);
      const auto apply = [&](Op op) {
#pragma unroll
        for (int i = 0; i < kChannels * kCount; ++i) {
          const int pack = i / kChannels, c = i % kChannels;
          v[pack][c] = apply_op<QuickMath>(op, v[pack][c], a[pack % kWidth][c], 0.f);
        }
      };
      switch (step.op) {
#define XDNN_CASE(op) \
  case Op::op:        \
    apply(Op::op);    \
    break;
        XDNN_INLINE_ACTIVATIONS(XDNN_CASE)
        XDNN_INLINE_ARITHMETIC(XDNN_CASE)
#undef XDNN_CASE
        default:
          const T* const corner = pinned(reinterpret_cast<const T*>(step.residual) + first);
          const int pitch = pinned(columns);
          // A missing row reads the first one instead, so that no branch separates the loads.
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            const T* const values =
                corner + unsigned(max(pinned(row(i / kWidth)), 0) * pitch) + i % kWidth * kChannels;
            add_product(v[i], read_channels<kChannels>(values), a[i % kWidth]);
          }
      }
    }
    if (result) write(reinterpret_cast<T*>(result));
  }
};

// Calls `launch`, and then enqueues whatever is left of the problem's epilogue.
void with_output(const Contraction& problem, Stream& stream,
                 const std::function<void(const InlineEpilogue&)>& launch);

}  // namespace xdnn::cuda
