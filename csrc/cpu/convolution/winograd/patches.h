// Finds the pixels that a block of tiles reads, and transforms them to Winograd's points.
#pragma once

#include "cpu/convolution/window.h"
#include "cpu/convolution/winograd/tiling.h"
#include "cpu/isa/isa.h"

namespace xdnn::cpu::winograd {

inline constexpr Index kMaxLanes = kMaxVectorBytes / 4;

// A matrix of f32 for each point. Rows are padded, so that whole vectors can be written.
struct PointMatrices {
  PointMatrices(Index points, Index rows, Index columns)
      : row_stride(round_up(columns * 4, kMaxVectorBytes)),
        point_stride(spread_stride(rows * row_stride)),
        bytes(points * point_stride) {}

  Rows matrix(Index point) const { return {data + point * point_stride, row_stride}; }
  // A row for each point.
  Rows points(Index row, Index column = 0) const {
    return {data + row * row_stride + column * 4, point_stride};
  }

  Byte* data = nullptr;
  Index row_stride, point_stride, bytes;
};

// Calls `visit(other_tap, channels, k)` for each tap that has channels within `range` of K. `k` is
// where those channels start within the range.
template <class Visit>
void for_other_taps(Interval range, Index channels, Visit visit) {
  for (Index tap = range.first / channels; tap * channels < range.end; ++tap) {
    const Index start = tap * channels, first = larger(range.first - start, 0);
    visit(tap, Interval{first, smaller(range.end - start, channels)}, start + first - range.first);
  }
}

class Patches {
 public:
  enum class Reads { kInputs, kOutputs };

  // `channels` are those of one group.
  Patches(const Isa& isa, const Tiling& tiling, const Images& images, Reads reads, Index channels);

  // Tiles are numbered through all images.
  void select(Interval tiles);

  // Transforms `range` of K. Row t of each matrix of `to` gets the selected tile t.
  void transform(Index group, Interval range, const PointMatrices& to) const;

  // The columns that `to` needs beyond the range, where a tap's last vector may end.
  Index spill() const { return other_taps_ > 1 && channels_ % kMaxLanes != 0 ? kMaxLanes : 0; }

  // Copies `range` of K of one tile without transforming it, with a row for each pixel.
  void copy(Index tile, Index group, Interval range, Rows to) const;

 private:
  const Byte* const* pixels(Index tile, Index other_tap) const {
    return pointers_.data() + (tile * other_taps_ + other_tap) * count_;
  }

  const Routines& routines_;
  const Tiling& tiling_;
  const Images& images_;
  const Reads reads_;
  const Index channels_, other_taps_, count_;
  const std::vector<Byte> zeros_;  // A pixel of padding.
  ToPoints to_points_;
  Interval tiles_ = {0, 0};
  std::vector<Index> indices_;
  std::vector<const Byte*> pointers_;
};

}  // namespace xdnn::cpu::winograd
