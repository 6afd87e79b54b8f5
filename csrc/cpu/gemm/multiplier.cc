#include "cpu/gemm/multiplier.h"

#include <cstring>

namespace xdnn::cpu {

Multiplier::Multiplier(const Microkernel& kernel, bool warm) : kernel_(kernel), warm_(warm) {
  if (kernel_.acquire) kernel_.acquire();
}

Multiplier::~Multiplier() {
  if (kernel_.release) kernel_.release();
}

void Multiplier::prefetch_rows(const RowSet& a, Interval runs, std::span<const Block> blocks,
                               Index columns) {
  if (runs.size() == 0) return;
  // The previous tile has already read up to the end of its last row.
  const Index previous = a.starts[runs.first - 1], advance = a.starts[runs.end - 1] - previous;
  // Only the outer form computes for long enough to prefetch all taps meanwhile. The others
  // prefetch only the last tap, since the previous rows have cached the rest.
  const bool outer = kernel_.form == Form::kOuter, deep = outer || kernel_.form == Form::kDot;
  for (const Block& block : outer || blocks.empty() ? blocks : blocks.last(1)) {
    const Index bytes = (deep ? block.depth : columns) * size_of(kernel_.a_type);
    // Rows that touch or overlap, as neighbouring outputs' lines of taps do, are one run of memory.
    if (advance > 0 && advance <= runs.size() * smaller(bytes, kHeadBytes)) {
      next_tile_.add(a.base + previous + block.a + bytes, advance);
      continue;
    }
    for (Index run = runs.first; run < runs.end; ++run)
      next_tile_.add_head(a.base + a.starts[run] + block.a, bytes);
  }
}

// Segments end at fixed positions of K, so a row that skips padding adds in the same order as a row
// that holds zeros there. Two kernels take no cuts: the dot form, whose lanes already share the
// chunk, and AMX, which cannot add the old C last.
void Multiplier::cut_depth(const Panels& b, std::span<const Block> blocks) {
  segments_.clear();
  if (b.depth <= kLongestSegment || blocks.empty() || kernel_.sum_type != DType::kF32 ||
      kernel_.form == Form::kDot || kernel_.row_run > 1)
    return segments_.push_back(blocks);
  const Index length = even_piece(b.depth, kLongestSegment, kernel_.depth_step);
  cut_blocks_.clear();
  cut_blocks_.reserve(blocks.size() + b.depth / length);  // So that the spans stay valid.
  Index end = 0;                                          // Of the current segment.
  for (Block rest : blocks) {
    for (Index k = rest.b / b.row_stride * b.depth_pack; rest.depth > 0;) {
      const bool starts = k >= end;
      if (starts) end = (k / length + 1) * length;
      const Index depth = smaller(rest.depth, end - k);
      cut_blocks_.push_back({rest.a, rest.b, depth});
      if (starts) segments_.push_back({&cut_blocks_.back(), std::size_t{0}});
      segments_.back() = {segments_.back().data(), segments_.back().size() + 1};
      rest = {rest.a + depth * size_of(kernel_.a_type), rest.b + b.offset(depth),
              rest.depth - depth};
      k += depth;
    }
  }
}

void Multiplier::run_segments(Tile& tile, bool accumulate, const LightSteps* steps) {
  auto lines = next_tile_.take();
  tile.accumulate = accumulate;
  for (std::size_t i = 0, count = segments_.size(); i < count; ++i, tile.accumulate = true) {
    const std::size_t requests = i + 1 == count ? lines.size() : lines.size() / (count - i);
    tile.prefetches = lines.data(), tile.prefetch_count = Index(requests);
    lines = lines.subspan(requests);
    tile.blocks = segments_[i].data(), tile.block_count = Index(segments_[i].size());
    tile.steps = i + 1 == count ? steps : nullptr;
    kernel_.run(tile);
  }
}

template <class SumsOf, class Prepare, class Finish>
void Multiplier::for_tiles(const RowSet& a, const Panels& b, std::span<const Block> blocks,
                           bool accumulate, Index strip, Index c_run_stride, SumsOf sums_of,
                           Prepare prepare, Finish finish, const LightSteps* steps) {
  const Byte* rows[kMaxTileRows];
  Byte* sums[kMaxTileRows];
  Tile tile = {.a = rows,
               .a_run_stride = a.run_stride,
               .b = b.data,
               .b_stride = b.row_stride,
               .panel_stride = b.panel_stride,
               .blocks = nullptr,
               .block_count = 0,
               .c = sums,
               .c_run_stride = c_run_stride,
               .runs = 0,
               .columns = b.columns,
               .accumulate = accumulate};
  cut_depth(b, blocks);
  // Tiles of even height, since a very short one cannot keep the multipliers busy.
  const Index total = Index(a.starts.size()), tallest = kernel_.rows / kernel_.row_run;
  const auto upcoming = std::exchange(upcoming_, {});
  const Index calls = upcoming[0].rows || upcoming[1].rows
                          ? ceil_div(total, tallest) * ceil_div(b.columns, strip)
                          : 0;
  // Short sums leave no time for more than the kernel's call.
  const bool is_plain =
      warm_ && kernel_.row_run == 1 && calls == 0 && segments_.size() == 1 && strip == b.columns;
  if (is_plain) {
    tile.blocks = segments_[0].data(), tile.block_count = Index(segments_[0].size());
    tile.steps = steps;
  }
  Index call = 0;
  for (Index first = 0; first < total; first += tile.runs) {
    const Index left = total - first;
    tile.runs = left <= tallest ? left : left < 2 * tallest ? (left + 1) / 2 : tallest;
    for (Index run = 0; run < tile.runs; ++run) {
      rows[run] = a.base + a.starts[first + run];
      sums[run] = sums_of(first, run);
      asm("");  // Too few rows to repay vectorizing this.
    }
    if (is_plain) {
      kernel_.run(tile);
      finish(Interval{first, first + tile.runs}, Interval{0, b.columns});
      continue;
    }
    const Interval next = {first + tile.runs, smaller(first + tile.runs + tallest, total)};
    if (a.in_place && !warm_) prefetch_rows(a, next, blocks, b.columns);
    for (Index column = 0; column < b.columns; column += strip, ++call) {
      const Interval columns = {column, smaller(column + strip, b.columns)};
      tile.b = b.data + (column ? column / b.width * b.panel_stride : 0);
      tile.columns = columns.size();
      prepare(Interval{first, first + tile.runs}, next, columns);
      if (calls) {
        for (const Upcoming& each : upcoming) next_tile_.add(each.share(call, calls));
      }
      run_segments(tile, accumulate, steps);
      finish(Interval{first, first + tile.runs}, columns);
    }
  }
}

void Multiplier::multiply(const RowSet& a, const Panels& b, std::span<const Block> blocks,
                          Rows sums, bool accumulate) {
  for_tiles(
      a, b, blocks, accumulate, b.columns, sums.stride,
      [&](Index first, Index run) { return sums[(first + run) * kernel_.row_run]; },
      [](Interval, Interval, Interval) {}, [](Interval, Interval) {});
}

void Multiplier::begin(Index slots, Index columns) {
  kept_ = between_chunks_.reserve(slots * sum_stride(columns));
}

void Multiplier::multiply(const RowSet& a, const Panels& b, std::span<const Block> blocks,
                          Chunk chunk, const Output& output, const Destination& destination) {
  const Index row_run = kernel_.row_run;
  const auto steps = kernel_.form == Form::kOuter && kernel_.sum_type == DType::kF32 && row_run == 1
                         ? output.light_steps(destination.column)
                         : std::nullopt;
  const bool whole = chunk.first && chunk.last;
  // Partial sums must not overwrite a residual.
  const bool spoils_residual = steps && steps->has_residual && steps->to_residual == 0 &&
                               (!whole || b.depth > kLongestSegment);
  const bool is_direct = (steps || output.takes_directly(kernel_.sum_type)) && !spoils_residual &&
                         (row_run == 1 || destination.row_step) &&
                         b.columns % kernel_.column_step == 0 && !destination.zeros;
  // A tile of AMX is stored only after all its sums, and long enough to wait for its own lines.
  const auto prefetch_output = [&](Interval current, Interval next, Interval columns) {
    const Interval runs = row_run > 1 ? current : next;
    if ((chunk.last || is_direct) && !(warm_ && (row_run == 1 || is_direct)))
      output.list_prefetches(
          {destination.rows + runs.first * row_run, destination.rows + runs.end * row_run},
          destination.column + columns.first, columns.size(), next_tile_);
  };
  if (is_direct) {
    const Rows result = output.rows();
    const Index offset = destination.column * size_of(kernel_.sum_type);
    for_tiles(
        a, b, blocks, !chunk.first, b.columns, destination.row_step * result.stride,
        [&](Index first, Index run) {
          return result[destination.rows[(first + run) * row_run]] + offset;
        },
        prefetch_output, [](Interval, Interval) {}, steps && chunk.last ? &*steps : nullptr);
    return;
  }

  // The tall tiles of AMX stay in the first-level cache only if they are narrow.
  constexpr Index kStripColumns = 128;
  const Index strip =
      whole && row_run > 1 ? even_piece(b.columns, kStripColumns, kernel_.columns) : b.columns;
  const Index stride = sum_stride(strip);
  // Narrow tiles are finished several at a time, to spread the cost of a call. Integer sums take
  // a quarter of the time, so more of them share one.
  const Index at_once = kernel_.sum_type == DType::kI32 ? 4096 : 512;
  const Index room = larger(smaller(at_once / b.columns, kMaxTileRows), kernel_.rows);
  const Rows sums = {whole ? tile_.reserve(room * stride) : kept_ + destination.first_slot * stride,
                     stride};
  Index unfinished = 0;  // The first slot whose sums still wait for the epilogue.
  const auto slot_sums = [&](Index slot) { return sums[whole ? slot - unfinished : slot]; };
  const auto sums_of = [&](Index first, Index run) { return slot_sums((first + run) * row_run); };
  const auto finish = [&](Interval runs, Interval columns) {
    const Index end = runs.end * row_run;
    const bool more = runs.end < Index(a.starts.size());
    if (!chunk.last || (more && end - unfinished + kernel_.rows <= room)) return;
    Byte* pointers[kMaxTileRows];
    Index rows[kMaxTileRows], count = 0;
    std::int32_t zeros[kMaxTileRows];
    for (Index slot = unfinished; slot < end; ++slot) {
      pointers[count] = slot_sums(slot);
      rows[count] = destination.rows[slot];
      zeros[count] = destination.zeros ? destination.zeros[slot] : 0;
      count += rows[count] != kNoRow;
    }
    output.finish({pointers, rows, count, kernel_.sum_type, destination.column + columns.first,
                   columns.size(), zeros,
                   destination.column_sums ? destination.column_sums + columns.first : nullptr});
    if (columns.end == b.columns) unfinished = end;
  };
  for_tiles(a, b, blocks, !chunk.first, strip, stride, sums_of, prefetch_output, finish);
}

Index Multiplier::column_sum_bytes(Index columns) const {
  return kernel_.a_type == DType::kU8 ? kernel_.row_run * sum_stride(columns) : 0;
}

void Multiplier::sum_columns(const Panels& b, Chunk chunk, Byte* sums) {
  Byte* ones = ones_.reserve(b.depth);
  std::memset(ones, 1, b.depth);
  const Index start = 0;
  const Block all = {0, 0, b.depth};
  multiply({ones, {&start, 1}}, b, {&all, b.depth > 0 ? 1u : 0u}, {sums, sum_stride(b.columns)},
           !chunk.first);
}

}  // namespace xdnn::cpu
