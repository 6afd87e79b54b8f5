#include "sycl/onednn/geometry.h"

#include <algorithm>
#include <span>

namespace xdnn::sycl_backend::onednn {
namespace {

constexpr std::size_t kMaxRank = 12;

// Many of oneDNN's kernels hold offsets in 32 bits.
Obstacle size_obstacle(const Contraction& problem) {
  for (const Array* array : problem.factors_and_result()) {
    if (array->elements() == 0) return "no empty sums";
    if (array->elements() > INT32_MAX) return "32-bit offsets";
  }
  return nullptr;
}

// [batch, positions..., channels] in memory.
Layout activations(Index batch, Index channels, const Dims& positions) {
  Layout layout = {{batch, channels}, Dims(positions.size() + 2, 1)};
  layout.sizes.insert(layout.sizes.end(), positions.begin(), positions.end());
  Index stride = channels;
  for (std::size_t i = positions.size(); i-- > 0; stride *= positions[i])
    layout.strides[2 + i] = stride;
  layout.strides[0] = stride;
  return layout;
}

// [taps..., channels, groups, features] in memory; oneDNN has [groups, out, in, taps...].
Layout weights(const Convolution& problem, const Dims& taps) {
  const Index row = problem.groups * problem.features;
  Layout layout = activations(1, problem.channels * row, taps);
  const int features = problem.pass == Pass::kData, channels = 1 - features;
  layout.sizes[features] = problem.features, layout.strides[features] = 1;
  layout.sizes[channels] = problem.channels, layout.strides[channels] = row;
  if (problem.groups > 1) {
    layout.sizes.insert(layout.sizes.begin(), problem.groups);
    layout.strides.insert(layout.strides.begin(), problem.features);
  }
  return layout;
}

// A labelled axis, with a stride of 0 in the arrays that lack it.
struct Label {
  Index size = 1, source = 0, weights = 0, result = 0;
};

// The axes that are longer than 1, with neighbours joined wherever all arrays allow it.
std::vector<Label> joined_labels(const Matmul& problem) {
  const auto stride = [](const Array& array, int axis) {
    return axis == MatmulAxis::kAbsent ? 0 : array.stride(axis);
  };
  std::vector<Label> labels;
  for (const MatmulAxis& axis : problem.axes) {
    if (axis.size == 1) continue;
    Label next = {axis.size, stride(problem.lhs, axis.lhs), stride(problem.rhs, axis.rhs),
                  stride(problem.result, axis.result)};
    const auto continues = [&](Index Label::* array) {
      return labels.back().*array == next.*array * next.size;
    };
    if (!labels.empty() && continues(&Label::source) && continues(&Label::weights) &&
        continues(&Label::result)) {
      next.size *= labels.back().size;
      labels.pop_back();
    }
    labels.push_back(next);
  }
  return labels;
}

Label take(std::vector<Label>& labels, std::vector<Label>::iterator position) {
  const Label label = *position;
  labels.erase(position);
  return label;
}

// oneDNN reads leading dimensions off the strides, so an axis of size 1 gets a natural one.
Layout matrices(std::vector<Label> labels, Label rows, Label columns, Index Label::* array) {
  labels.insert(labels.end(), {rows, columns});
  Layout layout = {Dims(labels.size()), Dims(labels.size())};
  Index extent = 1;
  for (std::size_t i = labels.size(); i-- > 0;) {
    const Index stride = labels[i].*array;
    layout.sizes[i] = stride ? labels[i].size : 1;
    layout.strides[i] = stride ? stride : extent;
    extent = larger(extent, layout.sizes[i] * layout.strides[i]);
  }
  return layout;
}

}  // namespace

std::variant<Geometry, Obstacle> geometry_of(const Convolution& problem) {
  if (const Obstacle obstacle = size_obstacle(problem)) return obstacle;
  // An outer axis along which only the activations vary is merged into the batch.
  Index images = problem.batch;
  for (int axis = 0; axis < problem.outer_rank; ++axis) {
    const Index size = problem.result.shape[axis];
    const bool continues_batch = problem.pass != Pass::kWeights && problem.rhs.shape[axis] == 1 &&
                                 problem.lhs.shape[axis] == size;
    if (size > 1 && !continues_batch) return "no batch of weights";
    images *= size;
  }

  Geometry geometry;
  std::span<const SpatialAxis> axes = problem.axes;
  while (axes.size() > 1 && axes[0].input * axes[0].kernel * axes[0].output == 1 &&
         axes[0].padding == 0)
    axes = axes.subspan(1);
  Dims input, taps, output;
  for (const SpatialAxis& axis : axes) {
    const Index extent = (axis.kernel - 1) * axis.dilation + 1, low = axis.padding;
    const Index high = (axis.output - 1) * axis.stride + extent - axis.input - low;
    if (low < 0 || high <= -axis.stride) return "no negative padding";
    // Some of oneDNN's kernels copy the input with its padding written out, so a huge padding or
    // stride would take huge memory.
    if (larger(low, high) >= smaller(extent, 4 * axis.input + 64) ||
        axis.stride > 4 * axis.input + 64)
      return "no bounds on the cost of so much padding or so long a stride";
    input.push_back(axis.input), taps.push_back(axis.kernel), output.push_back(axis.output);
    geometry.stride.push_back(axis.stride),
        geometry.gap.push_back(extent > 1 ? axis.dilation - 1 : 0);
    geometry.low.push_back(low), geometry.high.push_back(larger(high, 0));
  }

  const Layout x = activations(images, problem.groups * problem.channels, input);
  const Layout y = activations(images, problem.groups * problem.features, output);
  const Layout w = weights(problem, taps);
  const auto assign = [&](Geometry::Kind kind, Layout lhs, Layout rhs, Layout result, Index depth) {
    geometry.kind = kind, geometry.lhs = lhs, geometry.rhs = rhs, geometry.result = result,
    geometry.depth = depth;
    geometry.column_axis = 1;
    return geometry;
  };
  const Index per_group = problem.rhs.elements() / problem.groups;
  if (problem.pass == Pass::kForward)
    return assign(Geometry::kConvolution, x, w, y, per_group / problem.features);
  if (problem.pass == Pass::kData)
    return assign(Geometry::kDeconvolution, y, w, x, per_group / problem.channels);
  return assign(Geometry::kWeightGradient, x, y, w, per_group / problem.features);
}

std::variant<Geometry, Obstacle> geometry_of(const Matmul& problem) {
  if (const Obstacle obstacle = size_obstacle(problem)) return obstacle;
  Geometry geometry;
  std::vector<Label> batch = joined_labels(problem);
  Label depth, columns, rows;
  if (!batch.empty() && !batch.back().result) depth = take(batch, batch.end() - 1);
  if (!batch.empty()) {
    columns = take(batch, batch.end() - 1);
    if (!columns.result) return "one summed axis";
    if (columns.source && columns.weights) return "no batch axis after the columns";
  }
  geometry.swapped = columns.source != 0;
  if (geometry.swapped) {
    for (Label& label : batch) std::swap(label.source, label.weights);
    for (Label* label : {&depth, &columns}) std::swap(label->source, label->weights);
  }
  const auto row_count = [](const Label& label) { return label.weights ? 0 : label.size; };
  if (const auto longest = std::ranges::max_element(batch, {}, row_count);
      longest != batch.end() && row_count(*longest))
    rows = take(batch, longest);
  if (batch.size() + 2 > kMaxRank) return "at most 12 axes";

  geometry.lhs = matrices(batch, rows, depth, &Label::source);
  geometry.rhs = matrices(batch, depth, columns, &Label::weights);
  geometry.result = matrices(batch, rows, columns, &Label::result);
  if (geometry.swapped) std::swap(geometry.lhs, geometry.rhs);
  geometry.depth = depth.size;
  if (std::ranges::is_sorted(geometry.result.strides, std::greater{}))
    geometry.column_axis = int(batch.size()) + 1;
  return geometry;
}

}  // namespace xdnn::sycl_backend::onednn
