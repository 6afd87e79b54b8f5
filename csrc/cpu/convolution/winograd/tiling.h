// How Winograd's algorithm cuts an image into tiles.
//
// The last one or two axes that have 3 taps are transformed. A tile is one output thick along the
// remaining axes. Their taps, the "other taps", are summed like channels, so K is other taps times
// channels. Along a dilated axis, a tile's outputs lie as far apart as the taps.
#pragma once

#include "cpu/convolution/phase.h"

namespace xdnn::cpu::winograd {

class Tiling {
 public:
  // For a phase of stride 1.
  Tiling(const Phase& phase, Index size);

  Index rank() const { return rank_; }
  Index size() const { return size_; }

  // Of one tile.
  Index outputs() const { return power(size_); }
  Index points() const { return power(size_ + 2); }
  Index taps() const { return power(3); }
  Index other_taps() const { return phase_.taps() / taps(); }

  Index tiles_per_image() const { return axes_[0].tiles * axes_[1].tiles * axes_[2].tiles; }
  Index pixels_per_image() const;

  // These list the pixel of the image at each of a tile's outputs or inputs, or kNoRow where that
  // lies outside the image.
  void list_outputs(Index tile, Index* pixels) const;
  void list_inputs(Index tile, Index other_tap, Index* pixels) const;

  // Where a tap lies in the weights.
  Index weight_tap(Index other_tap, Index tap) const;

 private:
  struct Axis {
    bool transformed;
    Index size, spacing, tiles;  // A tile has `size` outputs, `spacing` apart.

    Index first_output(Index tile) const {
      return tile / spacing * spacing * size + tile % spacing;
    }
  };

  // Positions `first + i * spacing` along an axis of `size`, of which [0, end) are in use.
  struct Span {
    Index first, count, end, size;
  };

  Index power(Index base) const { return rank_ == 2 ? base * base : rank_ == 1 ? base : 1; }
  void list_pixels(const std::array<Span, kSpatialAxes>& spans, Index* pixels) const;

  Phase phase_;
  Index size_, rank_ = 0;
  std::array<Axis, kSpatialAxes> axes_;
};

}  // namespace xdnn::cpu::winograd
