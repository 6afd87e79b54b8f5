// The geometry of the three passes, as the sliding kernels see it.
#pragma once

#include "cuda/shared/partial_sums.h"
#include "cuda/sliding/lines.h"

namespace xdnn::cuda {

// A step of a forward pass reads `kStride` lines of x and finishes one of y. In a data gradient it
// reads one line of y and finishes `kStride` of x, with the taps reversed. `kEnlarges` says that
// the stride is the result's.
template <class Shape, bool kEnlarges>
struct StepReach {
  static_assert(Shape::kTaps % 2 == 1 && Shape::kStride <= 2);
  static constexpr int kIn = kEnlarges ? 1 : Shape::kStride, kOut = Shape::kStride / kIn;
  // The pixels of a line that a thread reads, and those that it finishes.
  static constexpr int kRead =
      kEnlarges ? Shape::kStrip + Shape::kSteps - 1 : (Shape::kStrip - 1) * kIn + Shape::kTaps;
  static constexpr int kWidth = Shape::kStrip * kOut;

  // The tap that joins a pixel of the source to one of the result, or -1. Each counts from the
  // corner of a step.
  XDNN_DEVICE static constexpr int tap(int line, int column, int result_line, int result_column) {
    const int h = line * kOut - result_line * kIn, w = column * kOut - result_column * kIn;
    return h >= 0 && h < Shape::kTaps && w >= 0 && w < Shape::kTaps ? h * Shape::kTaps + w : -1;
  }
};

// A forward pass or a data gradient.
struct ImagePass {
  // Position 0 of a step lies at `-padding` in the source, and at `-shift` in the result.
  struct Axis {
    int padding, shift, result_size;
  };

  Lines source;
  Axis down, across;
  const Byte* weights;
  int first_tap, tap_step;  // In elements.
  Parts parts;

  ImagePass() = default;
  explicit ImagePass(const Convolution& problem) : weights(problem.rhs.data) {
    const bool forward = problem.pass == Pass::kForward;
    const auto as_axis = [&](const SpatialAxis& axis) -> Axis {
      if (forward) return {int(axis.padding), 0, int(axis.output)};
      const Index strides = floor_div(axis.padding, axis.stride);
      return {int(ceil_div(axis.kernel, axis.stride) - 1 - strides),
              int(axis.padding - strides * axis.stride), int(axis.input)};
    };
    source = Lines(problem.lhs, problem, forward);
    down = as_axis(problem.axes[1]), across = as_axis(problem.axes[2]);
    const int size = int(problem.channels) * source.channels;
    first_tap = forward ? 0 : int(problem.rhs.elements()) - size, tap_step = forward ? size : -size;
  }

  // See `Parts::cut`.
  template <class Shape, bool kEnlarges>
  bool cut(const Convolution& problem, Index extra, double threads) {
    constexpr int kOut = StepReach<Shape, kEnlarges>::kOut;
    parts.last = int(ceil_div(down.result_size + down.shift, kOut));
    return problem.rhs.elements() < 1 << 28 &&
           parts.cut<Shape>(problem.batch, ceil_div(across.result_size + across.shift, kOut), extra,
                            threads);
  }

  XDNN_DEVICE Index first_row(int image) const {
    return Index{image} * (down.result_size * across.result_size);
  }

  // The result's row for a pixel, counted from `first_row`, or -1.
  XDNN_DEVICE int row(unsigned line, unsigned column) const {
    const bool inside = line < down.result_size && column < across.result_size;
    return inside ? int(line * across.result_size + column) : -1;
  }
};

struct WeightPass {
  Lines x, y;
  int top_padding, left_padding;
  Parts parts;
  int shares = 0;
  float* sums = nullptr;  // For each share, an array of the weights' shape.

  WeightPass() = default;
  explicit WeightPass(const Convolution& problem)
      : x(problem.lhs, problem, true),
        y(problem.rhs, problem, false),
        top_padding(int(problem.axes[1].padding)),
        left_padding(int(problem.axes[2].padding)) {}

  // What a part adds to one weight. The kernels multiply by zeros around both arrays, which turn
  // an infinity or a NaN of the other into a NaN at taps that never meet it. So they use this to
  // compute again each sum that is not finite. Each value of x passes through `of_x`.
  template <class Shape, class OfX = std::identity>
  XDNN_DEVICE float exact_sum(Part part, int tap, int channel, int feature, OfX of_x = {}) const {
    using T = typename Shape::T;
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < (part.end - part.begin) * Shape::kStrip && !isnan(sum); ++i) {
      const unsigned line = part.begin + i / Shape::kStrip, column = part.left + i % Shape::kStrip;
      const unsigned x_line = line * Shape::kStride + tap / Shape::kTaps - top_padding,
                     x_column = column * Shape::kStride + tap % Shape::kTaps - left_padding;
      if (line < y.height && column < y.width && x_line < x.height && x_column < x.width) {
        sum = fmaf(of_x(widen(*x.at<T>(part.image, x_line, x_column, channel))),
                   widen(*y.at<T>(part.image, line, column, feature)), sum);
      }
    }
    return sum;
  }
};

// Runs a kernel that derives from `WeightPass` and has `slabs`, and then adds up its shares. A
// block takes `block_parts` parts at a time.
template <class Kernel>
Launch in_shares(const Convolution& problem, Kernel kernel, Index block_parts, Index local_bytes) {
  return [=, &problem](Stream& stream) mutable {
    const PartialSums sums(problem, stream, ceil_div(kernel.parts.count, block_parts),
                           kernel.slabs.value, Kernel::kResident, local_bytes);
    kernel.shares = sums.shares(), kernel.sums = sums.data();
    stream.launch(kernel, Index{kernel.shares} * kernel.slabs.value, local_bytes);
    sums.add_up();
  };
}

}  // namespace xdnn::cuda
