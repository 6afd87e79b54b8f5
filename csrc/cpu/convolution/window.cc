#include "cpu/convolution/window.h"

#include <cstring>

#include "cpu/gemm/multiplier.h"

namespace xdnn::cpu {
namespace {

template <class Real>
void spread_channels(Byte* to, const Byte* from, const PixelFormat& format) {
  const auto* channels = reinterpret_cast<const Real*>(from);
  const Index fan_in = format.fan_in, fan_out = format.fan_out, groups = format.channels / fan_in;
  for (Index plane = 0; plane < fan_in; ++plane) {
    Real* values = reinterpret_cast<Real*>(to) + plane * (format.pitch / fan_in);
    for (Index copy = 0; copy < fan_out; ++copy) {
      for (Index g = 0; g < groups; ++g) values[g * fan_out + copy] = channels[g * fan_in + plane];
    }
  }
}

}  // namespace

Images::Images(const Convolution& problem, const Factor& factor)
    : origin_{factor.data,
              factor.type,
              factor.shape.back(),
              1,
              reinterpret_cast<const std::int32_t*>(factor.zero_point.data),
              0,
              factor.zero_point.stride(factor.rank() - 1)} {
  Dimensions shape = problem.result.shape;
  shape[problem.outer_rank] = problem.batch;
  values_ = IndexMap(shape, problem.outer_rank + 1, factor);
  zeros_ = IndexMap(shape, problem.outer_rank + 1, factor.zero_point);
}

Matrix Images::image(Index index) const {
  Matrix image = origin_;
  image.data += values_(index) * size_of(image.type);
  if (image.zero) image.zero += zeros_(index);
  return image;
}

Matrix Images::pixels(const Phase& phase, const Box& box) const {
  Index pixel = 0;
  for (int i = 0; i < kSpatialAxes; ++i) pixel = pixel * phase.axes[i].outputs + box.axes[i].first;
  return image(box.images.first).at(pixel, 0);
}

Window::Slots Window::slots(const Phase& phase, const Box& box, const PixelFormat& format,
                            int axis) {
  const PhaseAxis& a = phase.axes[axis];
  const Index outputs = box.axes[axis].size();
  const Index reach = (outputs - 1) * a.step + (a.taps - 1) * a.tap_step + 1;
  // With one output the stride does not matter, and keeping a long one would only enlarge the slack
  // after the copy.
  const bool sparse = outputs * a.taps < reach || a.step > reach;
  const bool by_output = a.taps == 0 || sparse || (axis == 2 && format.line_pitch);
  return {by_output, by_output ? outputs * a.taps : reach};
}

Index Window::line_bytes(const Phase& phase, const Box& box, const PixelFormat& format) {
  return size_of(format.type) * (format.line_pitch
                                     ? box.axes[2].size() * format.line_pitch
                                     : slots(phase, box, format, 2).count * format.pitch);
}

Index Window::staged_bytes(const Phase& phase, const Box& box, const PixelFormat& format) {
  return box.images.size() * slots(phase, box, format, 0).count *
         slots(phase, box, format, 1).count * line_bytes(phase, box, format);
}

void Window::lay_out(const Phase& phase, const Box& box, const PixelFormat& format, Index slack) {
  phase_ = phase, box_ = box, format_ = format, slack_ = slack;
  origin_ = 0;
  const Index size = size_of(format.type);
  Index stride = size * (format.in_place ? images_.channels() : format.pitch);
  line_bytes_ = line_bytes(phase, box, format);
  for (int axis = kSpatialAxes - 1; axis >= 0; --axis) {
    const PhaseAxis& a = phase.axes[axis];
    slots_[axis] = slots(phase, box, format, axis);
    const bool by_output = !format.in_place && slots_[axis].by_output;
    steps_[axis] = stride * (by_output ? a.taps : a.step);
    tap_steps_[axis] = stride * (by_output ? 1 : a.tap_step);
    if (axis == 2 && format.line_pitch) steps_[axis] = size * format.line_pitch;
    origin_ += format.in_place ? a.start * stride : -box.axes[axis].first * steps_[axis];
    stride = format.in_place ? stride * a.source_size
             : axis == 2     ? line_bytes_
                             : stride * slots_[axis].count;
  }
  image_bytes_ = stride;
}

Index Window::offset(Index image, Index depth, Index height, Index width) const {
  const Index start = format_.in_place ? images_.image(image).data - images_.image(0).data
                                       : (image - box_.images.first) * image_bytes_;
  return origin_ + start + depth * steps_[0] + height * steps_[1] + width * steps_[2];
}

Index Window::position(int axis, Index slot) const {
  const PhaseAxis& a = phase_.axes[axis];
  const Index first = box_.axes[axis].first;
  return slots_[axis].by_output ? a.position(first + slot / a.taps, slot % a.taps)
                                : a.position(first) + slot;
}

void Window::copy_pixels(Rows to, const Matrix& from, Index pixels) {
  const Index channels = format_.channels, bytes = channels * size_of(format_.type);
  if (pixels == 0) return;
  if (format_.fan_in * format_.fan_out > 1) {
    const Rows plain = {unspread_.reserve(pixels * bytes), bytes};
    routines_.convert(plain, format_.type, from, pixels, channels);
    const auto spread =
        format_.type == DType::kF64 ? spread_channels<double> : spread_channels<float>;
    for (Index pixel = 0; pixel < pixels; ++pixel) spread(to[pixel], plain[pixel], format_);
  } else if (to.stride == bytes && from.row_stride == channels && from.zero_column_stride == 0) {
    routines_.convert(to, format_.type, from, 1, pixels * channels);
  } else {
    routines_.convert(to, format_.type, from, pixels, channels);
  }
}

void Window::copy_line(Byte* line, const Matrix& source, int padding) {
  const PhaseAxis& a = phase_.axes[2];
  const Index pitch = format_.pitch * size_of(format_.type), start = position(2, 0);
  const auto every = [&](Index first, Index step) {
    // An empty run may start far out in the padding.
    Matrix pixels = source.at(smaller(larger(first, 0), a.source_size), 0);
    pixels.row_stride *= step;
    return pixels;
  };
  if (!slots_[2].by_output) {
    const Interval real = inside(start, 1, slots_[2].count, a.source_size);
    const Interval written = format_.pitch == format_.channels ? real : Interval{0, 0};
    std::memset(line, padding, written.first * pitch);
    std::memset(line + written.end * pitch, padding, line_bytes_ - written.end * pitch);
    return copy_pixels({line + real.first * pitch, pitch}, every(start + real.first, 1),
                       real.size());
  }

  std::memset(line, padding, line_bytes_);
  const Rows outputs = {line, steps_[2]};
  const Index count = box_.axes[2].size();
  // Where an output's taps are adjacent in the source and in the copy, they move as one row.
  Interval whole = {0, 0};
  if (a.tap_step == 1 && format_.pitch == source.row_stride && format_.channels == format_.pitch &&
      source.zero_column_stride == 0 && format_.fan_in * format_.fan_out == 1) {
    whole = inside(start, a.step, count, a.source_size - a.taps + 1);
    routines_.convert({outputs[whole.first], outputs.stride}, format_.type,
                      every(start + whole.first * a.step, a.step), whole.size(),
                      a.taps * format_.pitch);
  }
  for (const Interval rest : {Interval{0, whole.first}, Interval{whole.end, count}}) {
    for (Index tap = 0; tap < a.taps && rest.size() > 0; ++tap) {
      const Index first = start + rest.first * a.step + tap * a.tap_step;
      const Interval real = inside(first, a.step, rest.size(), a.source_size);
      copy_pixels({outputs[rest.first + real.first] + tap * pitch, outputs.stride},
                  every(first + real.first * a.step, a.step), real.size());
    }
  }
}

const Byte* Window::fill(Index first_channel) {
  if (format_.in_place) return images_.image(0).at(0, first_channel).data;
  Byte* const staged = memory_.reserve(box_.images.size() * image_bytes_ + slack_ * steps_[2]);
  if (image_bytes_ == 0) return staged;
  Byte* line = staged;
  const auto& [depth, height, width] = phase_.axes;
  for (Index index = box_.images.first; index < box_.images.end; ++index) {
    const Matrix image = images_.image(index).at(0, first_channel);
    // Padding stands for 0, which for a uint8 microkernel is stored as the zero point.
    const int padding = format_.type == DType::kU8 ? unsigned_zero(image) : 0;
    for (Index i = 0; i < slots_[0].count; ++i) {
      for (Index j = 0; j < slots_[1].count; ++j, line += line_bytes_) {
        const Index z = position(0, i), y = position(1, j);
        if (z < 0 || z >= depth.source_size || y < 0 || y >= height.source_size) {
          std::memset(line, padding, line_bytes_);
        } else {
          copy_line(line, image.at((z * height.source_size + y) * width.source_size, 0), padding);
        }
      }
    }
  }
  return staged;
}

BoxGrid fitting_boxes(const Tuning& tuning, Index images, const Phase& phase,
                      const PixelFormat& format, Index pixels, Index bytes) {
  const auto staged = [&](const BoxGrid& grid) {
    return Window::staged_bytes(phase, grid.box(0), format);
  };
  const Index one_output = staged(BoxGrid(images, phase, 1));
  bytes =
      larger(bytes, smaller(tuning.min_window_kernels * one_output, tuning.max_halo_window_bytes));
  for (;; pixels = pixels * 3 / 4) {
    const BoxGrid grid(images, phase, pixels);
    if (format.in_place || pixels <= 1 || staged(grid) <= bytes) return grid;
  }
}

bool runs_depthwise(const Routines& routines, Index groups, Index fan_in, Index fan_out) {
  const Index lanes = routines.vector_bytes / 4;
  return groups > 1 && (fan_in * fan_out <= 4 || (fan_in == 1 && fan_out < lanes));
}

PixelFormat depthwise_format(const Microkernel& kernel, Index columns, Index fan_in,
                             Index fan_out) {
  // A grouped kernel shuffles the channels in registers, so it reads plain pixels.
  if (kernel.form != Form::kDepthwise) fan_in = fan_out = 1;
  return {.type = kernel.a_type,
          .channels = columns / fan_out * fan_in,
          .pitch = fan_in * round_up(columns, kernel.column_step),
          .fan_in = fan_in,
          .fan_out = fan_out};
}

}  // namespace xdnn::cpu
