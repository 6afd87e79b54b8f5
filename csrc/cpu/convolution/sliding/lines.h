// The boxes of a sliding pass, and the lines of the source that one of them reads.
#pragma once

#include <vector>

#include "cpu/convolution/window.h"
#include "cpu/gemm/prefetch_list.h"
#include "cpu/isa/isa.h"

namespace xdnn::cpu::sliding {

// Part of one image of the result, or of y in a weight gradient.
struct Box {
  Index image;
  Interval rows, pixels, channels;

  Box line(Index row) const { return {image, {row, row + 1}, pixels, channels}; }
  // Whether the two differ only in their rows.
  bool is_in_column_of(const Box& other) const {
    return image == other.image && pixels == other.pixels && channels == other.channels;
  }
};

// A data gradient has a `PhaseAxis` for each remainder modulo the stride, and the other passes one.
class Axis {
 public:
  Axis(const Convolution& problem, int axis);

  // The outputs of a phase that lie among these positions of the result.
  static Interval outputs(const PhaseAxis& phase, Interval results);
  // The positions of the source that they read in all phases, padding included.
  Interval reach(Interval results) const;
  Interval without_padding(Interval positions) const;

  SmallVector<PhaseAxis, 2> phases;
};

// Only the width of a block of channels depends on the threads, and it changes the order of no sum.
struct Plan {
  Plan(const Convolution& problem, const Isa& isa);

  Index boxes_in_image() const;
  Index blocks() const { return ceil_div(channels, block); }
  // The boxes of all images are numbered as one, and down each image first.
  Box box(Index index, Index block_index) const;
  // Halves the blocks, within limits, until there are `wanted`.
  void narrow(Index wanted);
  // Shortens the boxes, until an image has about so many or each is one row.
  void shorten(Index wanted);
  // The bytes from one pixel of a copy to the next.
  Index pitch() const { return 4 * block; }

  // Whether a kernel can read or write the pixels of such an array where they are.
  bool takes_in_place(DType type) const;

  const Tuning& tuning;
  const Index lanes;
  const Axis height, width;
  const Index channels;
  const bool warm;  // See `Tuning::warm_bytes`.
  Index block, box_rows, box_pixels;
};

// The source's lines, as a pointer for each pixel. The pixels lie in place, or in a copy in f32. A
// line is set up when it is first needed, and takes the place of one that no later output reads.
class Lines {
 public:
  Lines(const Plan& plan, const Routines& routines, const Images& source);

  DType type() const { return in_place_ ? source_.type() : DType::kF32; }

  void move_to(const Box& box);
  // The pixels from this position on, of a row that is not padding.
  const Byte* const* at(Index row, Index position);

  // Lists what the `next` line of outputs reads, and the `current` one does not.
  void list_prefetches(const Box& current, const Box& next, PrefetchList& prefetches) const;

 private:
  const Plan& plan_;
  const Routines& routines_;
  const Images& source_;
  const bool in_place_;
  const Index length_;  // The pointers of a line.
  std::vector<const Byte*> pointers_;
  SmallVector<Index, 7> held_;  // The row in each slot.
  Scratch memory_;
  const Byte* zeros_;
  Rows copies_;
  Box box_ = {-1, {}, {}, {}};
  Matrix image_;
  Interval positions_, real_positions_;
};

// Scratch memory that starts as zeros. Kernels compute with its slack, where what an earlier call
// left might be subnormal, and slow.
Byte* zeroed(Scratch& memory, Index bytes);

}  // namespace xdnn::cpu::sliding
