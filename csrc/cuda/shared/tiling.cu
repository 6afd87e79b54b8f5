#include "cuda/shared/tiling.h"

#include <cmath>
#include <numeric>

#include "common/phases.h"

namespace xdnn::cuda {
namespace {

// With one tap the dilation has no effect, and would only make needless phases.
SpatialAxis simplified(SpatialAxis axis) {
  if (axis.kernel == 1) axis.dilation = 1;
  return axis;
}

AxisTiling forward_tiling(const SpatialAxis& axis) {
  const Index common = std::gcd(axis.stride, axis.dilation);
  AxisTiling tiling = {};
  tiling.source_size = int(axis.input), tiling.result_size = int(axis.output);
  tiling.step = int(axis.stride / common), tiling.source_step = int(axis.dilation);
  tiling.tap_step = 1, tiling.taps = int(axis.kernel);
  tiling.shifts = axis.dilation / common, tiling.shift_step = int(axis.stride);
  tiling.first[0] = {int(-axis.padding), tiling.taps, 0};
  return tiling;
}

AxisTiling data_tiling(const SpatialAxis& axis) {
  const StridePhases phases(axis);
  AxisTiling tiling = {};
  tiling.source_size = int(axis.output), tiling.result_size = int(axis.input);
  tiling.step = 1, tiling.source_step = int(phases.source_step());
  tiling.tap_step = int(-phases.tap_period());
  tiling.taps = int(ceil_div(axis.kernel, phases.tap_period()));
  tiling.remainders = axis.stride;
  tiling.shifts = tiling.source_step, tiling.shift_step = 1;
  for (Index index = 0; index < phases.count_with_taps(); ++index) {
    const StridePhase phase = phases.with_taps(index);
    tiling.first[phase.remainder] = {int(phase.start), int(phase.taps), int(phase.last_tap)};
  }
  return tiling;
}

}  // namespace

SharedBuffer::SharedBuffer(Shape shape, Index pixel_bytes, Index pixel_pitch, int threads,
                           int access)
    : size{int(shape[0]), int(shape[1]), int(shape[2])},
      pitch{int(shape[1] * shape[2] * pixel_pitch), int(shape[2] * pixel_pitch), int(pixel_pitch)},
      vectors(pixel_bytes / access),
      lane_bits(0) {
  // Moving to another column costs a thread about as much as copying three vectors.
  const auto cost = [&](int bits) {
    return ceil_div(size[2] * vectors.value, 1 << bits) * (ceil_div(size[1], threads >> bits) + 3);
  };
  for (int bits = 1; 1 << bits <= threads; ++bits) {
    if (cost(bits) <= cost(lane_bits)) lane_bits = bits;
  }
}

void SharedBuffer::stagger_lines(int step, Index distance) {
  for (int padding = 0; size[1] > 1 && padding < kBankBytes; padding += kVectorBytes) {
    if (((pitch[1] + padding) * step - distance) % kBankBytes != 0) continue;
    pitch[1] += padding;
    pitch[0] = size[1] * pitch[1];
    return;
  }
}

OutputTiling::OutputTiling(const Convolution& problem) : images(problem.batch) {
  for (int i = 0; i < kSpatialAxes; ++i) {
    AxisTiling& tiling = axes[i];
    tiling =
        (problem.pass == Pass::kData ? data_tiling : forward_tiling)(simplified(problem.axes[i]));
    tiling.kernel = int(problem.axes[i].kernel);
    tiling.phases = Index{tiling.remainders.value} * tiling.shifts.value;
    tiling.outputs = int(ceil_div(tiling.result_size, tiling.phases.value));
  }
}

bool OutputTiling::can_hold(const Convolution& problem) {
  const double channels =
      double(problem.groups) * double(larger(problem.channels, problem.features));
  double x = 1, y = 1, tiles = double(problem.batch);
  for (SpatialAxis axis : problem.axes) {
    axis = simplified(axis);
    if (axis.stride > kMaxStride || axis.dilation > 1 << 14 || axis.kernel > 1 << 13 ||
        std::abs(axis.padding) > 1 << 28 || larger(axis.input, axis.output * axis.stride) > 1 << 29)
      return false;
    x *= double(axis.input), y *= double(axis.output);
    // At worst a tile has one output, and every phase has as many as the longest.
    tiles *= double(problem.pass == Pass::kData ? round_up(axis.input, axis.stride * axis.dilation)
                                                : round_up(axis.output, axis.dilation));
  }
  const double groups = double(problem.groups);
  const double image =
      std::fmax(x * double(problem.channels), y * double(problem.features)) * groups;
  return image < 0x1p31 && tiles * std::ceil(channels / 16) < 0x1p31;
}

Shape OutputTiling::source_shape(Shape tile) const {
  for (int i = 0; i < kSpatialAxes; ++i) tile[i] = (tile[i] - 1) * axes[i].step + axes[i].taps;
  return tile;
}

Index OutputTiling::count() const {
  Index count = images;
  for (const AxisTiling& axis : axes) count *= Index{axis.phases.value} * axis.tiles.value;
  return count;
}

double OutputTiling::fit(const Footprint& footprint) {
  // Starting a block takes as long as copying `kBlockBytes`. `stagger_lines` adds at most
  // `kLineBytes` to a line.
  constexpr Index kBlockBytes = 4096, kLineBytes = 112;
  const auto bytes = [&](Shape tile) {
    const Shape source = source_shape(tile);
    const Index line = source[2] * footprint.source_bytes + kLineBytes;
    const Index output_line =
        tile[2] * footprint.output_bytes + (footprint.output_bytes ? kLineBytes : 0);
    return source[0] * source[1] * line + tile[0] * tile[1] * output_line + footprint.fixed_bytes;
  };
  double least = INFINITY;
  Shape best = {};
  for (Index depth = 1; depth < 2 * axes[0].outputs && depth <= 16; depth *= 2) {
    for (Index width = footprint.width_step;; width *= 2) {
      Shape tile = {even_piece(axes[0].outputs, depth), 1,
                    even_piece(axes[2].outputs, width, footprint.width_step)};
      const Index first_line = bytes(tile), next_line = bytes({tile[0], 2, tile[2]}) - first_line;
      if (first_line > footprint.budget || volume(tile) > footprint.most_outputs) break;
      tile[1] = even_piece(axes[1].outputs, smaller(1 + (footprint.budget - first_line) / next_line,
                                                    footprint.most_outputs / volume(tile)));
      double total = double(bytes(tile) + kBlockBytes +
                            round_up(volume(tile), footprint.output_step) * footprint.output_work);
      for (int i = 0; i < kSpatialAxes; ++i) total *= double(ceil_div(axes[i].outputs, tile[i]));
      if (total <= least) least = total, best = tile;
      if (width >= axes[2].outputs) break;
    }
  }
  for (int i = 0; i < kSpatialAxes && least < INFINITY; ++i)
    axes[i].tile = int(best[i]), axes[i].tiles = ceil_div(axes[i].outputs, best[i]);
  return least;
}

bool OutputTiling::fit_either(Footprint footprint) {
  OutputTiling roomy = *this;
  const double cost = fit(footprint);
  footprint.budget = kMaxLocalBytes;
  const double roomy_cost = roomy.fit(footprint);
  // Fewer resident blocks overlap less, so a larger tile has to save much.
  if (cost > 2 * roomy_cost) *this = roomy;
  return roomy_cost < INFINITY;
}

Index spread_budget(const Convolution& problem, Index budget) {
  constexpr Index kBlocks = 256, kLeast = 12 << 10;
  const Index bytes =
      larger(larger(problem.lhs.bytes(), problem.rhs.bytes()), problem.result.bytes());
  return smaller(budget, larger(bytes / kBlocks, kLeast));
}

}  // namespace xdnn::cuda
