#include "cpu/convolution/winograd/tiling.h"

#include "cpu/gemm/output.h"
#include "cpu/kernels/contracts/winograd.h"

namespace xdnn::cpu::winograd {

Tiling::Tiling(const Phase& phase, Index size) : phase_(phase), size_(size) {
  for (int i = kSpatialAxes - 1; i >= 0; --i) {
    const PhaseAxis& axis = phase.axes[i];
    axes_[i] = {false, 1, 1, axis.outputs};
    if (axis.taps != kWinogradTaps || rank_ == 2) continue;
    ++rank_;
    const Index spacing = axis.tap_step, period = size * spacing;
    axes_[i] = {true, size, spacing,
                axis.outputs / period * spacing + smaller(axis.outputs % period, spacing)};
  }
}

Index Tiling::pixels_per_image() const {
  return phase_.axes[0].outputs * phase_.axes[1].outputs * phase_.axes[2].outputs;
}

void Tiling::list_pixels(const std::array<Span, kSpatialAxes>& spans, Index* pixels) const {
  const auto& [depth, height, width] = spans;
  const auto holds = [](const Span& span, Index at) { return at >= 0 && at < span.end; };
  for (Index i = 0, z = depth.first; i < depth.count; ++i, z += axes_[0].spacing) {
    for (Index j = 0, y = height.first; j < height.count; ++j, y += axes_[1].spacing) {
      const bool real = holds(depth, z) && holds(height, y);
      const Index line = real ? (z * height.size + y) * width.size : 0;
      for (Index k = 0, x = width.first; k < width.count; ++k, x += axes_[2].spacing)
        *pixels++ = real && holds(width, x) ? line + x : kNoRow;
    }
  }
}

void Tiling::list_outputs(Index tile, Index* pixels) const {
  std::array<Span, kSpatialAxes> spans;
  Digits tiles(tile);
  for (int i = kSpatialAxes - 1; i >= 0; --i) {
    const Index outputs = phase_.axes[i].outputs;
    spans[i] = {axes_[i].first_output(tiles.take(axes_[i].tiles)), axes_[i].size, outputs, outputs};
  }
  list_pixels(spans, pixels);
}

void Tiling::list_inputs(Index tile, Index other_tap, Index* pixels) const {
  std::array<Span, kSpatialAxes> spans;
  Digits tiles(tile), taps(other_tap);
  for (int i = kSpatialAxes - 1; i >= 0; --i) {
    const PhaseAxis& a = phase_.axes[i];
    const Axis& axis = axes_[i];
    const Index output = axis.first_output(tiles.take(axis.tiles));
    // A partial tile must not read the pixels that negative padding crops: they would add rounding
    // error.
    const Index end = smaller(a.source_size, a.position(a.outputs - 1, a.taps - 1) + 1);
    spans[i] = {a.position(output, axis.transformed ? 0 : taps.take(a.taps)),
                axis.transformed ? size_ + 2 : 1, end, a.source_size};
  }
  list_pixels(spans, pixels);
}

Index Tiling::weight_tap(Index other_tap, Index tap) const {
  Digits others(other_tap), transformed(tap);
  Index index = 0, stride = 1;
  for (int i = kSpatialAxes - 1; i >= 0; stride *= phase_.axes[i--].weight_size) {
    const PhaseAxis& a = phase_.axes[i];
    const Index coordinate = (axes_[i].transformed ? transformed : others).take(a.taps);
    index += (a.weight_start + coordinate * a.weight_step) * stride;
  }
  return index;
}

}  // namespace xdnn::cpu::winograd
