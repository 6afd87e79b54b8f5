// The strip kernel: depthwise layers in all three passes, groups of very few channels, and batches
// of tiny matrices. Such products share too little between columns for a tile.
//
// A work-item computes four neighbouring channels (its lanes) of four rows (its strip), and reads
// global memory directly. Where the next tap lies as far on as the next row, as with stride 1, it
// slides a window over the left factor and loads each element only once.
#include <algorithm>
#include <cstdlib>

#include "gpu/general/kernels.h"

namespace xdnn::gpu {

// Reading any type takes a few more registers than Battlemage gives a kernel unasked.
template <class Element>
struct StripRegisters {
  static constexpr bool kManyRegisters = std::is_void_v<Element>;
};

namespace {

constexpr int kStrip = 4;

// A product's axes, sorted by what a work-item does with them.
struct StripAxes {
  Axis lane, strip, tap;  // A line is one run along `tap`, the fastest axis of K.
  Axes other_lanes, other_rows, lines;
  Place origin;
  std::array<Index, kSpatialAxes> limits;

  explicit StripAxes(const Product& product)
      : other_rows(product.rows),
        lines(product.depth),
        origin(product.origin),
        limits(std::to_array(product.limits)) {
    for (const Axes* axes : {&product.columns, &product.batch}) {
      for (const Axis& axis : *axes) append(other_lanes, axis);
    }
    lane = extract(other_lanes, [](const Axis& axis) { return smaller(axis.size, 4); });
    tap = extract(lines, [&](const Axis& axis) {
      const auto slides_here = [&](const Axis& row) { return slides(row, axis); };
      return smaller(axis.size, 3) + 3 * std::ranges::any_of(other_rows, slides_here);
    });
    // Within a line, only one axis may meet padding.
    strip = extract(other_rows, [&](const Axis& axis) -> Index {
      const int padded = axis.padded_axis(), other = tap.padded_axis();
      if (padded >= 0 && other >= 0 && padded != other) return 0;
      return smaller(axis.size, 3) + 3 * slides(axis, tap);
    });
    make_first(std::max({strip.padded_axis(), tap.padded_axis(), 0}));
  }

  // Renumbers the padded axes, so that lines run along the first.
  void make_first(int padded_axis) {
    const auto renumber = [=](auto& values) { std::swap(values[0], values[padded_axis]); };
    for (Axes* axes : {&other_rows, &lines}) {
      for (Axis& axis : *axes) renumber(axis.step.position);
    }
    for (Place* place : {&strip.step, &tap.step, &origin}) renumber(place->position);
    renumber(limits);
  }

  static bool slides(const Axis& strip, const Axis& tap) {
    return strip.step.lhs == tap.step.lhs && strip.step.lhs_zero == 0 &&
           std::ranges::equal(strip.step.position, tap.step.position);
  }

  // Removes the first axis with the highest score, if that is positive.
  template <class Score>
  static Axis extract(Axes& axes, Score score) {
    const auto best = std::ranges::max_element(axes, {}, score);
    if (best == axes.end() || score(*best) == 0) return {};
    const Axis axis = *best;
    axes.erase(best);
    return axis;
  }

  Index threads() const {
    return ceil_div(lane.size, 4) * count(other_lanes) * ceil_div(strip.size, kStrip) *
           count(other_rows);
  }
};

struct StripTask {
  Operands operands;
  Axis lane, strip, tap;
  Divisor64 quads, strips, taps;
  AxisTable other_lanes, other_rows, lines;
  Place origin;
  Index limits[kSpatialAxes];
  Index threads, depth, part_depth;
  bool slides, result_quads;
};

// Reads four lanes of a factor of any type, at any stride.
struct AnyReader {
  const FactorView& factor;
  Index stride, zero_stride;
  int lanes;

  XDNN_DEVICE Float4 operator()(Index offset, Index zero_offset) const {
    Float4 v = gather_call(factor.data, factor.type, offset, stride, lanes);
    if (factor.zero) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        v[i] -= float(global(factor.zero)[zero_offset + (i < lanes ? i : 0) * zero_stride]);
    }
    return v;
  }
};

// Reads four aligned neighbours of a float type.
template <class T>
struct QuadReader {
  const FactorView& factor;

  XDNN_DEVICE Float4 operator()(Index offset, Index) const {
    return load4(reinterpret_cast<const T*>(global(factor.data)) + offset);
  }
};

// `Element` is the type of both factors if a `QuadReader` can read them, or else void.
template <class Sum, class Element>
struct Strips : StripTask, StripRegisters<Element> {
  static constexpr int kThreads = 128;
  using Quad = Pack<Sum, 4>;

  XDNN_DEVICE void operator()(Item item) const {
    Index index = item.group() * kThreads + item.thread();
    if (index >= threads) return;
    Place corner = origin;
    const Index first_lane = 4 * quads.take(index);
    corner.advance(lane.step, first_lane);
    other_lanes.take(index, corner);
    const Index first_row = kStrip * strips.take(index);
    corner.advance(strip.step, first_row);
    other_rows.take(index, corner);
    const Index part = index;
    const int lanes = int(smaller(lane.size - first_lane, 4));
    const int rows = int(smaller(strip.size - first_row, kStrip));

    Quad sums[kStrip] = {};
    if constexpr (std::is_void_v<Element>) {
      add_part(sums, corner, rows, part,
               AnyReader{operands.lhs, lane.step.lhs, lane.step.lhs_zero, lanes},
               AnyReader{operands.rhs, lane.step.rhs, lane.step.rhs_zero, lanes});
    } else {
      add_part(sums, corner, rows, part, QuadReader<Element>{operands.lhs},
               QuadReader<Element>{operands.rhs});
    }
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const Index first = corner.result + row * strip.step.result;
      operands.output.store(
          part, [&](int i) { return first + i * lane.step.result; }, shift(sums, Quad{}), lanes,
          result_quads);
    }
  }

  template <class Reader>
  XDNN_DEVICE void add_part(Quad (&sums)[kStrip], const Place& corner, int rows, Index part,
                            Reader lhs, Reader rhs) const {
    Index line = part * part_depth, left = smaller(depth - line, part_depth);
    for (Index first_tap = taps.take(line); left > 0; first_tap = 0, ++line) {
      const Index length = smaller(tap.size - first_tap, left);
      left -= length;
      Place place = lines.at(line, corner);
      place.advance(tap.step, first_tap);
      if (is_within(place.position[1], limits[1]) && is_within(place.position[2], limits[2]))
        add_line(sums, place, length, rows, lhs, rhs);
    }
  }

  template <class Reader>
  XDNN_DEVICE void add_line(Quad (&sums)[kStrip], Place place, Index length, int rows, Reader lhs,
                            Reader rhs) const {
    Float4 window[kStrip] = {};
#pragma unroll 1
    for (Index t = 0; t < length; ++t) {
      // A sliding window must also load the elements that the strip's rows will need at later taps.
      const Index needed = slides ? rows + length - 1 - t : rows;
      const auto read = [&](int row) {
        return row < needed &&
                       is_within(place.position[0] + row * strip.step.position[0], limits[0])
                   ? lhs(place.lhs + row * strip.step.lhs,
                         place.lhs_zero + row * strip.step.lhs_zero)
                   : Float4{};
      };
      shift(window, read(kStrip - 1));
      if (t == 0 || !slides) {
#pragma unroll
        for (int row = 0; row < kStrip - 1; ++row) window[row] = read(row);
      }
      const Float4 b = rhs(place.rhs, place.rhs_zero);
#pragma unroll
      for (int i = 0; i < 4 * kStrip; ++i)
        sums[i / 4][i % 4] += Sum(window[i / 4][i % 4]) * Sum(b[i % 4]);
      place.lhs += tap.step.lhs, place.rhs += tap.step.rhs;
      place.position[0] += tap.step.position[0];
    }
  }
};

template <class Sum, class Element>
void launch(const StripTask& task, Stream& stream) {
  using Kernel = Strips<Sum, Element>;
  stream.launch(Kernel{task, {}}, ceil_div(task.threads, Kernel::kThreads));
}

}  // namespace

StripWork strip_work(const Product& product) {
  const StripAxes axes(product);
  const bool scattered = larger(axes.lane.step.lhs, axes.lane.step.rhs) > 1;
  return {axes.threads(), double(axes.threads()) * 4 * kStrip * (scattered ? 20 : 12)};
}

void run_strips(const Product& product, const Operands& operands, Stream& stream) {
  const StripAxes axes(product);
  const auto digits = upload_axes({&axes.other_lanes, &axes.other_rows, &axes.lines}, stream);
  const StripTask task = {.operands = operands,
                          .lane = axes.lane,
                          .strip = axes.strip,
                          .tap = axes.tap,
                          .quads = Divisor64(ceil_div(axes.lane.size, 4)),
                          .strips = Divisor64(ceil_div(axes.strip.size, kStrip)),
                          .taps = Divisor64(axes.tap.size),
                          .other_lanes = digits[0],
                          .other_rows = digits[1],
                          .lines = digits[2],
                          .origin = axes.origin,
                          .limits = {axes.limits[0], axes.limits[1], axes.limits[2]},
                          .threads = axes.threads() * operands.parts,
                          .depth = count(product.depth),
                          .part_depth = ceil_div(count(product.depth), operands.parts),
                          .slides = StripAxes::slides(axes.strip, axes.tap),
                          .result_quads = operands.output.takes_quads(axes.lane)};

  const DType type = operands.lhs.type;
  if (are_integers(type, operands.rhs.type)) return launch<std::int32_t, void>(task, stream);
  if (type != operands.rhs.type ||
      !has_aligned_runs(product, axes.lane, operands.lhs, &Place::lhs, 4) ||
      !has_aligned_runs(product, axes.lane, operands.rhs, &Place::rhs, 4))
    return launch<float, void>(task, stream);
  if (type == DType::kBF16) return launch<float, BFloat16>(task, stream);
  if (type == DType::kF16) return launch<float, Float16>(task, stream);
  launch<float, float>(task, stream);
}

}  // namespace xdnn::gpu
