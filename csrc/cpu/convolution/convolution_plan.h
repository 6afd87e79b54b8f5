// The microkernel, operand formats and blocks of a direct convolution or data gradient.
#pragma once

#include "cpu/convolution/filters.h"
#include "cpu/convolution/window.h"
#include "cpu/gemm/kernel_choice.h"
#include "cpu/gemm/long_sums.h"
#include "cpu/gemm/packed_weights.h"
#include "cpu/gemm/teams.h"
#include "cpu/runtime/threads.h"

namespace xdnn::cpu {

// A weight block is some columns of one group in one phase. A task takes a box of pixels through a
// bundle of consecutive weight blocks, which fit the cache together once they are packed.
struct ConvolutionPlan {
  explicit ConvolutionPlan(const Convolution& problem)
      : problem(problem),
        isa(current_isa()),
        tuning(*isa.tuning),
        largest(largest_phase(problem)),
        phases(phase_count(problem)),
        filters(problem),
        grouped(grouped_microkernel(isa, problem)),
        depthwise(grouped ||
                  (fan_in > 0 && runs_depthwise(*isa.routines, problem.groups, fan_in, fan_out))),
        groups(depthwise ? 1 : problem.groups),
        columns(depthwise ? problem.groups * fan_out : fan_out),
        kernel(grouped ? *grouped
                       : choose_microkernel(
                             isa, problem,
                             {largest.taps() * fan_in, columns, line_values(), depthwise})),
        corrects_sums(needs_column_sums(kernel, problem)),
        // Taps on padding cannot be skipped if a correction for zero points counts all taps, or by
        // AMX, whose rows come in evenly spaced runs.
        trim(!corrects_sums && kernel.row_run == 1) {
    const Index step = kernel.depth_step;
    // Padding a whole line of taps to the step of K, and not each tap, must save a quarter of K.
    unrolled =
        4 * round_up(line_values(), step) < 3 * largest.axes[2].taps * round_up(fan_in, step);
    tap_depth = unrolled ? fan_in : round_up(fan_in, step);
    const Blocking blocking =
        Blocking::of(tuning, kernel, depth(largest), columns,
                     smaller(round_up(columns, kernel.column_step), tuning.min_packed_columns),
                     problem.packed_rhs.data);
    chunk_depth = blocking.depth;
    parts = fewest_parts(kernel.sum_type, chunks(largest), chunk_depth);
    column_step = depthwise ? kMaxVectorBytes / 4 * (grouped ? 1 : fan_out) : kernel.columns;
    block_columns = even_piece(columns, blocking.columns, column_step);
  }

  Index line_values() const { return largest.axes[2].taps * fan_in; }
  Index line_depth(const Phase& phase) const {
    return round_up(phase.axes[2].taps * tap_depth, kernel.depth_step);
  }
  Index depth(const Phase& phase) const {
    return phase.axes[0].taps * phase.axes[1].taps * line_depth(phase);
  }
  Index chunks(const Phase& phase) const { return ceil_div(depth(phase), chunk_depth); }
  Index column_blocks() const { return ceil_div(columns, block_columns); }
  Index weight_blocks() const { return phases * groups * column_blocks(); }
  Index weight_block_bytes() const {
    return Panels(kernel, chunk_depth, smaller(block_columns, columns)).bytes();
  }
  bool chunked() const { return depth(largest) > chunk_depth; }

  // The depthwise forms have too few weights to gain from packing them before the call.
  std::optional<PackedWeights::Shape> packed_shape() const {
    if (problem.pass != Pass::kForward || depthwise ||
        problem.rhs.elements(problem.outer_rank) != problem.rhs.elements())
      return std::nullopt;
    const Index lines = largest.axes[0].taps * largest.axes[1].taps;
    return PackedWeights::Shape{kernel, groups, lines, columns, tap_depth, line_depth(largest)};
  }

  PixelFormat format(const Phase& phase, Index block) const {
    const bool readable =
        problem.lhs.type == kernel.a_type && kernel.row_run == 1 && (trim || !phase.has_padding());
    if (depthwise) {
      PixelFormat format = depthwise_format(kernel, block, fan_in, fan_out);
      format.in_place =
          readable && format.fan_in * format.fan_out == 1 && columns % kernel.column_step == 0;
      return format;
    }
    const bool wide =
        groups == 1 || fan_in * size_of(kernel.a_type) >= tuning.min_group_bytes_in_place;
    return {.type = kernel.a_type,
            .channels = fan_in,
            .pitch = tap_depth,
            .in_place = readable && wide && fan_in % kernel.depth_step == 0,
            .line_pitch = unrolled ? line_depth(phase) : 0};
  }

  // Chooses the boxes, their slices and the bundles. None changes the order of any sum.
  BoxGrid divide(const Threads& threads) {
    const Index all_pixels = BoxGrid(filters.images, largest, INT32_MAX).box(0).pixels();
    if (suits_slices(all_pixels, threads)) return divide_into_slices(all_pixels, threads);
    const auto fit_bundle = [&] {
      return chunked() ? 1 : even_piece(weight_blocks(), cache_bytes() / 2 / weight_block_bytes());
    };
    bundle = fit_bundle();
    Index pixels = smaller(all_pixels, tuning.box_pixels);
    if (bundle > 1 || depthwise) {
      // The box is read more than once, so it should stay in the cache.
      const Index pixel_bytes = (fan_in + fan_out) * problem.groups * size_of(problem.lhs.type);
      pixels = smaller(pixels, larger(cache_bytes() / 2 / pixel_bytes,
                                      tuning.min_cached_box_tiles * kernel.rows));
    }
    const Index window_bytes = chunked() ? tuning.chunked_window_bytes : cache_bytes() / 2;
    while (true) {
      const BoxGrid grid =
          fitting_boxes(tuning, filters.images, largest,
                        format(largest, smaller(block_columns, columns)), pixels, window_bytes);
      const Index tasks = filters.sets * ceil_div(weight_blocks(), bundle) * grid.count();
      const bool is_even = 6 * tasks >= 5 * round_up(tasks, threads.count);
      if (problem.packed_rhs.data && is_even && grid.box(0).pixels() <= tuning.max_even_box_pixels)
        return grid;
      if (tasks >= threads.wanted_tasks()) {
        // A worker keeps its weights from box to box, so more boxes cost little.
        pixels = ceil_div(grid.box(0).pixels(), 2);
        if (chunked() || tasks >= threads.wanted_fine_tasks() ||
            pixels < tuning.min_fine_box_pixels)
          return grid;
        continue;
      }
      // Splitting the pixels makes each thread pack the same weights, so the columns are split
      // first unless there are many pixels.
      const Index share = all_pixels / threads.count;
      const bool cut_columns = chunked() ? pixels < tuning.chunked_rows_per_column * block_columns
                                         : share < tuning.rows_per_column * block_columns * bundle;
      if (cut_columns && bundle > 1) {
        bundle = ceil_div(bundle, 2);
      } else if (cut_columns && block_columns > larger(column_step, tuning.min_task_columns)) {
        block_columns = round_up(block_columns / 2, column_step);
      } else if (pixels > tuning.min_task_tiles * kernel.rows) {
        pixels = ceil_div(grid.box(0).pixels(), 2);
      } else {
        return grid;
      }
    }
  }

  // With few pixels for each thread, boxes would be so small that their edges make short tiles.
  // A window in place and packed weights cost a task nothing, so it can take a slice of a large
  // box.
  bool suits_slices(Index all_pixels, const Threads& threads) const {
    return problem.packed_rhs.data && groups == 1 && threads.count > 1 &&
           all_pixels <= threads.count * tuning.box_pixels &&
           format(largest, block_columns).in_place &&
           stays_cached(tuning, kernel, depth(largest), block_columns);
  }

  BoxGrid divide_into_slices(Index all_pixels, const Threads& threads) {
    const Teams chosen =
        Teams::of(tuning, kernel, threads.count, all_pixels, fan_in, depth(largest), columns);
    teams = chosen.count;
    block_columns = even_piece(chosen.columns, block_columns, column_step);
    const BoxGrid grid(filters.images, largest, tuning.box_pixels);
    const Index shortest =
        larger(tuning.min_task_work / (block_columns * depth(largest)), kernel.rows);
    slices = smaller(ceil_div(threads.wanted_fine_tasks(), weight_blocks() * grid.count()),
                     ceil_div(grid.box(0).pixels(), shortest));
    return grid;
  }

  // For `TaskQueue::next`: the boxes that repay packing another bundle of weights.
  Index fewest_to_join(const BoxGrid& grid) const {
    if (slices > 1 || chunked() || grid.count() == 1 || bundle == weight_blocks()) return 1;
    return ceil_div(joined_rows(tuning, kernel), grid.box(0).pixels());
  }

  const Convolution& problem;
  const Isa& isa;
  const Tuning& tuning;
  const Phase largest;
  const Index phases;
  const Filters filters;
  const Index fan_in = filters.fan_in, fan_out = filters.fan_out;
  const Microkernel* const grouped;
  const bool depthwise;  // Vectors run across the groups, as they do for a grouped kernel too.
  const Index groups, columns;  // The depthwise form has one group with all columns.
  const Microkernel& kernel;
  const bool corrects_sums;  // See `needs_column_sums`.
  const bool trim;           // Whether taps that fall on padding are skipped.
  bool unrolled;             // See PixelFormat::line_pitch.
  Index tap_depth;           // The channels of a tap, padded.
  Index parts;               // That K is split into: 1 unless the sums are very long.
  Index chunk_depth, column_step, block_columns, bundle = 1;
  Index slices = 1;  // Of a box: see `Regions::slice`.
  Index teams = 1;   // See cpu/gemm/teams.h.
};

}  // namespace xdnn::cpu
