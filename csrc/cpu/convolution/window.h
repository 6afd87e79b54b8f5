// A window is the part of x or y that a box of outputs reads. It is either read in place or staged:
// copied to the cache in the microkernel's type, with its padding written out. Either way, the
// address that an output reads with a tap is `offset(output) + tap_offset(tap)`.
#pragma once

#include <vector>

#include "cpu/convolution/phase.h"
#include "cpu/isa/tuning.h"
#include "cpu/kernels/contracts/kernel_set.h"
#include "cpu/runtime/index_map.h"
#include "cpu/runtime/memory.h"

namespace xdnn::cpu {

// x or y, with its outer axes and its batch axis numbered as one.
class Images {
 public:
  Images(const Convolution& problem, const Factor& factor);

  // Rows are the pixels of an image, and columns the channels.
  Matrix image(Index index) const;
  // The pixels from a box's first output on. Only for y, where a box's outputs are consecutive.
  Matrix pixels(const Phase& phase, const Box& box) const;
  DType type() const { return origin_.type; }
  Index channels() const { return origin_.row_stride; }

 private:
  Matrix origin_;
  IndexMap values_, zeros_;
};

// What a window holds of each pixel.
struct PixelFormat {
  DType type;
  Index channels;
  Index pitch;  // Values from one pixel to the next; those beyond `channels` are zero.
  bool in_place = false;
  // If not 0, each output has a separate copy of its taps along the last axis, padded to this many
  // values. With few channels that wastes less than padding each tap to the microkernel's step of
  // K.
  Index line_pitch = 0;
  // For the depthwise form, on groups of `fan_in` channels and `fan_out` outputs. A pixel is then
  // `fan_in` planes of `pitch / fan_in` values. Plane c holds channel c of each group, repeated
  // `fan_out` times, so that it lines up with the outputs.
  Index fan_in = 1, fan_out = 1;
};

class Window {
 public:
  Window(const Routines& routines, const Images& images) : routines_(routines), images_(images) {}

  // The size of the staged copy.
  static Index staged_bytes(const Phase& phase, const Box& box, const PixelFormat& format);

  // Fixes the offsets below. `slack` more pixels along the last axis will be readable.
  void lay_out(const Phase& phase, const Box& box, const PixelFormat& format, Index slack = 0);
  // Stages the channels from `first_channel` on, if needed. Returns the address that the offsets
  // count from.
  const Byte* fill(Index first_channel);

  Index offset(Index image, Index depth, Index height, Index width) const;
  Index step(int axis) const { return steps_[axis]; }
  Index tap_offset(Index depth, Index height, Index width) const {
    return depth * tap_steps_[0] + height * tap_steps_[1] + width * tap_steps_[2];
  }

 private:
  // Along one axis, a copy holds every position in reach, or each output's taps if those are fewer.
  struct Slots {
    bool by_output;
    Index count;
  };

  static Slots slots(const Phase& phase, const Box& box, const PixelFormat& format, int axis);
  static Index line_bytes(const Phase& phase, const Box& box, const PixelFormat& format);
  Index position(int axis, Index slot) const;
  void copy_line(Byte* line, const Matrix& source, int padding);
  void copy_pixels(Rows to, const Matrix& from, Index pixels);

  const Routines& routines_;
  const Images& images_;
  Phase phase_;
  Box box_;
  PixelFormat format_;
  std::array<Slots, kSpatialAxes> slots_;
  std::array<Index, kSpatialAxes> steps_, tap_steps_;
  Index origin_ = 0, line_bytes_ = 0, image_bytes_ = 0, slack_ = 0;
  Scratch memory_, unspread_;
};

// The largest boxes, of at most `pixels` outputs, whose staged windows fit in `bytes`.
BoxGrid fitting_boxes(const Tuning& tuning, Index images, const Phase& phase,
                      const PixelFormat& format, Index pixels, Index bytes);

// Whether a convolution's groups are so small that vectors should run across them.
bool runs_depthwise(const Routines& routines, Index groups, Index fan_in, Index fan_out);

// The format for the depthwise or a grouped form with `columns` outputs, a whole number of groups.
PixelFormat depthwise_format(const Microkernel& kernel, Index columns, Index fan_in, Index fan_out);

}  // namespace xdnn::cpu
