// A problem's shapes in oneDNN's terms, or why it has none.
#pragma once

#include <compare>

#include "sycl/library.h"

namespace xdnn::xpu::onednn {

using Dims = std::vector<Index>;

// An array as it lies in memory, with its axes in oneDNN's order.
struct Layout {
  Dims sizes, strides;
  auto operator<=>(const Layout&) const = default;
};

struct Form {
  enum Kind { kMatmul, kConvolution, kDeconvolution, kWeightGradient };

  Kind kind = kMatmul;
  Layout lhs, rhs, result;
  // Matmul only: lhs has the result's columns, so it plays the weights.
  bool swapped = false;
  // For each spatial axis. `gap` is the dilation less one.
  Dims stride, gap, low, high;
  Index depth = 0;  // The most terms that a sum has.
  // The axis of `result` that is the problem's last, or -1 if post-ops could not index operands.
  int column_axis = -1;

  auto operator<=>(const Form&) const = default;
};

// Completes "oneDNN has ...".
using Obstacle = const char*;

std::variant<Form, Obstacle> form_of(const Convolution& problem);
std::variant<Form, Obstacle> form_of(const Matmul& problem);

}  // namespace xdnn::xpu::onednn
