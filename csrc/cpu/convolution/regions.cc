#include "cpu/convolution/regions.h"

namespace xdnn::cpu {

void Regions::add_line(Index offset, Index step, Index row, Index row_step, Index count,
                       Index row_run) {
  if (row_run == 1) {
    const std::size_t first = starts.size();
    starts.resize(first + count);
    result_rows.resize(first + count);
    for (Index i = 0; i < count; ++i) {
      starts[first + i] = offset + i * step;
      result_rows[first + i] = row + i * row_step;
    }
    return;
  }
  // The rows of a run are evenly spaced in memory. A run that reaches past the end of one line of
  // outputs goes on into the next. The slots that fall between the two lines are computed, and then
  // dropped.
  Index slot = row_run;
  if (!starts.empty() && step > 0 && (offset - starts.back()) % step == 0)
    slot = (offset - starts.back()) / step;
  for (Index i = 0; i < count; ++i, ++slot) {
    if (slot >= row_run) {
      slot = 0;
      starts.push_back(offset + i * step);
      result_rows.resize(result_rows.size() + row_run, kNoRow);
    }
    result_rows[result_rows.size() - row_run + slot] = row + i * row_step;
  }
}

void Regions::arrange(const Phase& phase, const Box& box, const Window& window, Index row_run,
                      bool trim) {
  for (int i = 0; i < kSpatialAxes; ++i) {
    const PhaseAxis& axis = phase.axes[i];
    auto& stretches = stretches_[i];
    stretches.clear();
    for (Index output = box.axes[i].first; output < box.axes[i].end;) {
      const Interval all = {0, axis.taps}, taps = trim ? axis.real_taps(output) : all;
      // Outputs that use all taps form one stretch, which ends where the last tap leaves the
      // source.
      const Index last = axis.position(0, axis.taps - 1);
      const Index inner_end =
          trim ? inside(last, axis.step, box.axes[i].end, axis.source_size).end : box.axes[i].end;
      const Index end = taps == all ? larger(inner_end, output + 1) : output + 1;
      if (stretches.empty() || stretches.back().taps != taps)
        stretches.push_back({{output, end}, taps});
      stretches.back().outputs.end = output = end;
    }
  }

  clear();
  const PhaseAxis &depth = phase.axes[0], &height = phase.axes[1], &width = phase.axes[2];
  // Runs need a distinct offset for each row. In a window without taps, all offsets are equal.
  const Index step = phase.taps() ? window.step(2) : 0;
  starts.reserve(box.pixels()), result_rows.reserve(box.pixels());
  const auto add_region = [&](const Stretch& zs, const Stretch& ys, const Stretch& xs) {
    const Index first_run = Index(starts.size()), x = xs.outputs.first;
    for (Index image = box.images.first; image < box.images.end; ++image) {
      for (Index z = zs.outputs.first; z < zs.outputs.end; ++z) {
        const Index plane = image * depth.result_size + depth.result_start + z * depth.result_step;
        const Index origin = window.offset(image, z, 0, x);
        for (Index y = ys.outputs.first; y < ys.outputs.end; ++y) {
          const Index line =
              plane * height.result_size + height.result_start + y * height.result_step;
          const Index row = line * width.result_size + width.result_start + x * width.result_step;
          add_line(origin + y * window.step(1), step, row, width.result_step, xs.outputs.size(),
                   row_run);
        }
      }
    }
    regions.push_back({{zs.taps, ys.taps, xs.taps}, {first_run, Index(starts.size())}});
  };
  for (const Stretch& zs : stretches_[0]) {
    for (const Stretch& ys : stretches_[1]) {
      for (const Stretch& xs : stretches_[2]) add_region(zs, ys, xs);
    }
  }
}

Interval Regions::slice(Index index, Index count, Index tile_runs) const {
  const auto tiles_of = [&](const Region& region) {
    return ceil_div(region.runs.size(), tile_runs);
  };
  Index tiles = 0;
  for (const Region& region : regions) tiles += tiles_of(region);
  const auto first_run = [&](Index tile) {
    for (const Region& region : regions) {
      if (tile < tiles_of(region)) return share(region.runs, tile, tiles_of(region)).first;
      tile -= tiles_of(region);
    }
    return Index(starts.size());
  };
  const Interval some = share({0, tiles}, index, count);
  return {first_run(some.first), first_run(some.end)};
}

}  // namespace xdnn::cpu
