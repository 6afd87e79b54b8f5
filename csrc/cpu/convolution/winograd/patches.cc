#include "cpu/convolution/winograd/patches.h"

#include "cpu/gemm/output.h"

namespace xdnn::cpu::winograd {

Patches::Patches(const Isa& isa, const Tiling& tiling, const Images& images, Reads reads,
                 Index channels)
    : routines_(*isa.routines),
      tiling_(tiling),
      images_(images),
      reads_(reads),
      channels_(channels),
      other_taps_(reads == Reads::kInputs ? tiling.other_taps() : 1),
      count_(reads == Reads::kInputs ? tiling.points() : tiling.outputs()),
      zeros_(images.channels() * size_of(images.type())),
      indices_(count_) {
  const Transforms transforms = isa.transforms(tiling.size(), tiling.rank(), images.type());
  to_points_ = reads == Reads::kInputs ? transforms.inputs : transforms.output_gradients;
}

void Patches::select(Interval tiles) {
  if (tiles == tiles_) return;
  tiles_ = tiles;
  pointers_.resize(tiles.size() * other_taps_ * count_);
  const Byte** pointer = pointers_.data();
  const Index per_image = tiling_.tiles_per_image(), pixel_bytes = Index(zeros_.size());
  for (Index tile = tiles.first; tile < tiles.end; ++tile) {
    const Byte* image = images_.image(tile / per_image).data;
    for (Index tap = 0; tap < other_taps_; ++tap) {
      reads_ == Reads::kInputs ? tiling_.list_inputs(tile % per_image, tap, indices_.data())
                               : tiling_.list_outputs(tile % per_image, indices_.data());
      for (const Index pixel : indices_)
        *pointer++ = pixel == kNoRow ? zeros_.data() : image + pixel * pixel_bytes;
    }
  }
}

void Patches::transform(Index group, Interval range, const PointMatrices& to) const {
  for (Index tile = 0; tile < tiles_.size(); ++tile) {
    for_other_taps(range, channels_, [&](Index tap, Interval channels, Index k) {
      to_points_(pixels(tile, tap), group * channels_ + channels.first, channels.size(),
                 to.points(tile, k));
    });
  }
}

void Patches::copy(Index tile, Index group, Interval range, Rows to) const {
  for_other_taps(range, channels_, [&](Index tap, Interval channels, Index k) {
    for (Index i = 0; i < count_; ++i) {
      const Matrix pixel = {pixels(tile, tap)[i], images_.type(), 0, 1};
      routines_.convert({to[i] + k * 4, 0}, DType::kF32,
                        pixel.at(0, group * channels_ + channels.first), 1, channels.size());
    }
  });
}

}  // namespace xdnn::cpu::winograd
