// The geometry that the convolution loops work in.
//
// A forward convolution is one phase. The outputs of a data gradient fall into one phase for each
// remainder modulo the stride; each is a forward convolution of stride 1 with some of the taps, so
// the holes of a strided transposed convolution are never visited.
#pragma once

#include <array>

#include "common/problems/convolution.h"
#include "cpu/runtime/index_map.h"

namespace xdnn::cpu {

// The n in [0, count) for which `start + n * step` lies in [0, size).
inline Interval inside(Index start, Index step, Index count, Index size) {
  const Index first = smaller(larger(ceil_div(-start, step), 0), count);
  return {first, larger(smaller(ceil_div(size - start, step), count), first)};
}

// Output o and tap t read position `start + o * step + t * tap_step` of the source.
struct PhaseAxis {
  Index outputs, taps;
  Index start, step, tap_step, source_size;
  Index result_start, result_step, result_size;
  Index weight_start, weight_step, weight_size;

  Index position(Index output, Index tap = 0) const {
    return start + output * step + tap * tap_step;
  }
  // The taps of an output that do not fall on padding.
  Interval real_taps(Index output) const {
    return inside(position(output), tap_step, taps, source_size);
  }
  bool reads_like(const PhaseAxis& other) const {
    return outputs == other.outputs && taps == other.taps && start == other.start;
  }
  bool has_padding() const { return start < 0 || position(outputs - 1, taps - 1) >= source_size; }
};

struct Phase {
  std::array<PhaseAxis, kSpatialAxes> axes;

  Index taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  bool has_padding() const {
    return axes[0].has_padding() || axes[1].has_padding() || axes[2].has_padding();
  }
};

// A forward pass and a weight gradient have one phase, the same for both.
Index phase_count(const Convolution& problem);
Phase make_phase(const Convolution& problem, Index index);
// The same along one axis.
Index phase_count(const Convolution& problem, int axis);
PhaseAxis make_phase_axis(const Convolution& problem, int axis, Index remainder);
// Phase 0, but with as many taps as any phase has: an upper bound for sizes.
Phase largest_phase(const Convolution& problem);

// Some images, and an interval of outputs on each axis.
struct Box {
  Interval images;
  std::array<Interval, kSpatialAxes> axes;

  Index pixels() const { return images.size() * axes[0].size() * axes[1].size() * axes[2].size(); }
  bool operator==(const Box&) const = default;
  Box clipped_to(const Phase& phase) const;
};

// Cuts images into even boxes of at most `pixels` outputs, whole lines and images where they fit.
class BoxGrid {
 public:
  BoxGrid(Index images, const Phase& phase, Index pixels);

  Index count() const;
  Box box(Index index, Index first_image = 0) const;

 private:
  std::array<Index, 1 + kSpatialAxes> totals_, sizes_;
};

}  // namespace xdnn::cpu
