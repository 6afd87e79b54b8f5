// How the blocks of a batch norm or a group norm share x, and walk over it twice.
//
// An example is a matrix whose rows are its pixels. A block takes a slab of its columns, and one of
// the slab's `parts`: every `parts`-th band of rows, where a band has one vector for each thread.
// The first walk sums. It starts at the end of x, which the layer before has left in the
// second-level cache. The second walk goes back the same way, so it starts with the bands that are
// still in shared memory, and goes on with those that are most likely in that cache.
#pragma once

#include <cooperative_groups.h>

#include "common/problems/channel_norm.h"
#include "cuda/norm/blocks.h"
#include "gpu/device/divisor.h"

namespace xdnn::cuda::norm {

struct Slabs {
  // The bands on their way in each direction, where shared memory has the room. Elsewhere it is 2.
  static constexpr int kAheadForward = 6, kAheadBackward = 4;

  int rows, pitch;  // Of an example. The pitch counts vectors.
  int lanes;        // The vectors in a row of a slab. The last slab may have fewer.
  int slabs, parts;
  int band_rows, bands;  // The last band may lack rows.
  int arrays, kept;  // A band takes a sheet for each array, and shared memory keeps so many bands.
  int last_sheet;    // Of the last band, within the ring.
  Divisor64 by_parts{1}, by_slabs{1}, by_lanes{1};
  float4* records;  // Each block's sums, if there are several parts.
  int ahead;        // Of the bands on their way.

  // A slab holds whole groups, and has a thread for each channel.
  static bool can_hold(const ChannelNorm& problem);
  static Index record_count(const ChannelNorm& problem);
  static Slabs plan(const ChannelNorm& problem, const Device& device, int arrays, float4* records);

  Index sheets() const { return kScratchSheets + arrays * kept; }
};

// One thread's share of the walks. Offsets count vectors from the start of an array like x.
template <int kColumns, int kAhead>
class Walk {
 public:
  using Sums = SumPairs<kColumns>;

  XDNN_DEVICE Walk(Item item, const Slabs& plan) : item_(item), plan_(plan) {
    Index block = item.group(), thread = item.thread();
    part = plan.by_parts.take(block);
    const int first_lane = plan.by_slabs.take(block) * plan.lanes;
    lane_ = plan.by_lanes.take(thread), row_ = thread, example = block;
    const int own_lanes = min(plan.lanes, plan.pitch - first_lane);
    first_channel = first_lane * kColumns, channels = own_lanes * kColumns;
    const int rows_apart = plan.parts * plan.band_rows;
    // The last band of the walk is the one that may be incomplete.
    const int row = plan.rows - rows_apart + part * plan.band_rows + row_;
    const bool has_work = row_ < plan.band_rows && lane_ < own_lanes;
    bands_ = has_work ? plan.bands - (row < (plan.bands - 1) * rows_apart) : 0;
    first_ = (unsigned(example) * plan.rows + row) * plan.pitch + first_lane + lane_;
    stride_ = unsigned(rows_apart) * plan.pitch;
    ring_ = Slot::in_sheet(item, kScratchSheets);
  }

  int example, part, first_channel, channels;

  // Starts the first copies of `forth`. `fetch(slot, offset, reuse)` starts those of one band.
  template <class Fetch>
  XDNN_DEVICE void start(Fetch fetch) const {
#pragma unroll
    for (int band = 0; band < kAhead; ++band) {
      if (band < 2 || plan_.ahead == kAhead) fetch_ahead(band, band * plan_.arrays, fetch);
    }
  }

  // Calls `add(slot, offset, sums)` for each band, and returns the sums.
  template <class Fetch, class Add>
  XDNN_DEVICE Sums forth(Fetch fetch, Add add) const {
    constexpr int kShortSum = 32;  // Two levels of sums keep long ones accurate.
    Sums total;
    int sheet = 0, sheet_ahead = after((plan_.ahead - 1) * plan_.arrays);
#pragma unroll 1
    for (int band = 0; band < plan_.bands;) {
      Sums sums;
#pragma unroll 1
      for (const int end = min(band + kShortSum, plan_.bands); band < end; ++band) {
        await_band();
        if (band < bands_) add(ring_ + sheet, offset(band), sums);
        fetch_ahead(band + plan_.ahead, sheet_ahead, fetch);
        sheet = after(sheet), sheet_ahead = after(sheet_ahead);
      }
      total.add(sums);
    }
    return total;
  }

  // Between the walks: adds an array that only `back` needs to the bands in shared memory.
  XDNN_DEVICE void fetch_for_kept(const uint4* array, int place) const {
    int sheet = plan_.last_sheet;
#pragma unroll 1
    for (int band = plan_.bands - 1; band >= max(plan_.bands - plan_.kept, 0); --band) {
      if (band < bands_) (ring_ + (sheet + place)).start_copy(array + offset(band), Reuse::none());
      sheet = before(sheet);
    }
    end_batch();
  }

  // Calls `use(slot, offset, is_kept)` for each band, from the last to the first. A kept band's
  // slot is as the first walk has left it.
  template <class Fetch, class Use>
  XDNN_DEVICE void back(Fetch fetch, Use use) const {
    int sheet = plan_.last_sheet;
    await_batches<0>();
#pragma unroll 1
    for (int band = plan_.bands - 1; band >= 0; --band) {
      await_band();
      if (band < bands_) use(ring_ + sheet, offset(band), band + plan_.kept >= plan_.bands);
      if (const int next = band - plan_.kept; unsigned(next) < unsigned(bands_))
        fetch(ring_ + sheet, offset(next), Reuse::none());
      end_batch();
      sheet = before(sheet);
    }
  }

  // Adds up the threads' sums over the whole slab, in every block alike. Returns a table of each
  // channel's two totals, in shared memory.
  XDNN_DEVICE float2* totals(Sums sums) const {
    const int lanes = plan_.lanes, record_size = Sums::kPieces * lanes;
    sum_down(item_, sums, row_, plan_.band_rows, lanes);
    if (plan_.parts > 1) {
      float4* const records = plan_.records + (item_.group() - part) * record_size + lane_;
      if (row_ == 0) {
#pragma unroll
        for (int i = 0; i < Sums::kPieces; ++i)
          records[part * record_size + i * lanes] = sums.pieces[i];
      }
      cooperative_groups::this_grid().sync();
      sums = {};
      const int rows = min(plan_.band_rows, plan_.parts);
#pragma unroll 4
      for (int other = row_ < rows ? row_ : plan_.parts; other < plan_.parts; other += rows) {
#pragma unroll
        for (int i = 0; i < Sums::kPieces; ++i)
          sums.add(i, __ldcg(records + other * record_size + i * lanes));
      }
      sum_down(item_, sums, row_, rows, lanes);
    }
    item_.barrier();
    if (row_ == 0) {
#pragma unroll
      for (int i = 0; i < Sums::kPieces; ++i)
        item_.local<float4>()[lane_ * Sums::kPieces + i] = sums.pieces[i];
    }
    item_.barrier();
    return item_.local<float2>();
  }

  // Thread c gives a record of floats for channel c, and each thread gets those of its own
  // channels. This uses the scratch sheets after the table of `totals`.
  template <class Record>
  XDNN_DEVICE void hand_out(Record given, Record (&own)[kColumns]) const {
    constexpr int kFields = sizeof(Record) / sizeof(float);
    float* const table = item_.local<float>() + kSheetBytes / sizeof(float);
    const auto* fields = reinterpret_cast<const float*>(&given);
#pragma unroll
    for (int i = 0; i < kFields; ++i) table[i * kBlockThreads + item_.thread()] = fields[i];
    item_.barrier();
#pragma unroll
    for (int i = 0; i < kFields; ++i) {
      const auto v = reinterpret_cast<Pack<float, kColumns>*>(table + i * kBlockThreads)[lane_];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) reinterpret_cast<float*>(own + c)[i] = v[c];
    }
  }

 private:
  XDNN_DEVICE unsigned offset(int band) const { return first_ - band * stride_; }

  // The bands' sheets form a ring.
  XDNN_DEVICE int after(int sheet) const {
    return sheet + plan_.arrays == plan_.kept * plan_.arrays ? 0 : sheet + plan_.arrays;
  }
  XDNN_DEVICE int before(int sheet) const {
    return (sheet == 0 ? plan_.kept * plan_.arrays : sheet) - plan_.arrays;
  }

  XDNN_DEVICE void await_band() const {
    if (plan_.ahead < kAhead) await_batches<1>();
    await_batches<kAhead - 1>();
  }

  template <class Fetch>
  XDNN_DEVICE void fetch_ahead(int band, int sheet, Fetch fetch) const {
    const Reuse reuse = band + plan_.kept >= plan_.bands ? Reuse::none() : Reuse::likely();
    if (band < bands_) fetch(ring_ + sheet, offset(band), reuse);
    end_batch();
  }

  Item item_;
  const Slabs& plan_;
  int row_, lane_, bands_;
  unsigned first_, stride_;
  Slot ring_;
};

}  // namespace xdnn::cuda::norm
