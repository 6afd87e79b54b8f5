// The block sizes and thresholds of the loops. Each row of the table of instruction sets names one
// such record. Winograd's cost model is in cpu/convolution/winograd/costs.cc.
//
// Those that cut K also decide the order of additions, so changing them changes the last bits.
#pragma once

#include "common/types.h"

namespace xdnn::cpu {

struct Tuning {
  // ---- Packing
  // Of K, in one column of a packed block of B. More would let rounding errors grow.
  Index max_chunk_bytes = 8192;
  // A packed block with fewer columns would reread A too often.
  Index min_packed_columns = 64;
  Index max_packed_columns = 1024;

  // ---- Sharing work between threads
  // Finishing and storing one element of a result takes as long as this many multiply-adds.
  double work_per_result = 16;
  // Columns are not halved further to make more tasks,
  Index min_task_columns = 32;
  // nor are rows, counted in register tiles.
  Index min_task_tiles = 4;
  // With fewer rows per column for each thread, N is split before M.
  Index rows_per_column = 4;

  // ---- Elementwise
  // The most columns in a block.
  Index elementwise_columns = 256;
  // The values in a block, which stays in the first-level cache.
  Index elementwise_block = 4096;
  Index elementwise_task_blocks = 16;

  // ---- Matmul
  // Register tiles of rows of A whose copy stays in the cache beside B.
  Index band_tiles = 8;
  // The same for the much taller tiles of AMX.
  Index band_tiles_with_runs = 2;
  // When K is one chunk.
  Index task_rows = 512;
  // When K has several chunks, a task keeps its sums between them:
  Index chunked_task_rows = 2048;
  // at most this many.
  Index chunked_task_sums = 1 << 19;
  // K is split if the result has few square blocks of this side.
  Index split_k_block = 128;

  // ---- Matmul without packing
  // Reading B in place this often costs as much as packing it,
  Index matvec_passes = 4;
  // or this often if packing allows VNNI or AMX,
  Index matvec_passes_with_dot_units = 2;
  // or once if K or N is below this.
  Index matvec_small_side = 64;
  // Contiguous rows of B that stay cached for all passes,
  Index matvec_row_block = 32;
  // or contiguous columns.
  Index matvec_column_block = 16;
  // The sums of one pass, which stay in the first-level cache.
  Index matvec_task_sums = 4096;
  // K is split to reach this many tasks, as long as a part has
  Index matvec_tasks = 16;
  // this much of B in all,
  Index matvec_part_bytes = 1 << 18;
  // and this much for each of its sums.
  Index matvec_part_bytes_per_sum = 128;

  // ---- Convolution and data gradient
  // The most outputs in a task.
  Index box_pixels = 1024;
  // A box shrinks to fit the cache, but not below this many register tiles.
  Index min_cached_box_tiles = 32;
  // Chunked weights are repacked for each box, so its window may exceed the cache.
  Index chunked_window_bytes = 2 << 20;
  // Replaces `rows_per_column` when the weights are chunked.
  Index chunked_rows_per_column = 8;
  // A narrower group is read faster from a compact copy.
  Index min_group_bytes_in_place = 128;

  // ---- Weight gradient
  // Taps times channels in a block: enough to repay transposing y.
  Index gradient_columns = 384;
  // The most, if x is copied and not read in place.
  Index gradient_staged_columns = 1024;
  Index gradient_min_channels = 32;
  // Enough to repay gathering x.
  Index gradient_features = 256;
  // Fewer are not halved to make more tasks.
  Index gradient_min_split_features = 64;
  // Narrow groups share a block up to this many channels.
  Index gradient_group_channels = 64;
  // Few enough that the pixels in use stay in the first-level cache.
  Index gradient_grouped_columns = 128;
  Index gradient_depthwise_groups = 256;
  // Of one feature over a box's pixels. AMX takes twice as many.
  Index gradient_box_bytes = 1024;
  Index gradient_depthwise_min_pixels = 128;
  Index gradient_depthwise_max_pixels = 512;

  // ---- Norms
  // Of the rows that are measured and then written, while they are in the first-level cache.
  Index norm_block_elements = 2048;
  // The most that are summed in f32.
  Index norm_piece_columns = 4096;
  // Rows are split between tasks if one would not stay in the cache beside its scale and gradients,
  Index norm_whole_row_columns = 1 << 18;
  // or if they are longer than this,
  Index norm_unsplit_columns = 8192;
  // and would make fewer tasks than this.
  Index norm_whole_row_tasks = 16;
  // The rows that share a scale are split to reach this many tasks, as long as a task has
  Index norm_tasks = 64;
  // this many elements,
  Index norm_task_elements = 16384;
  // and enough rows to repay its own sums for dscale and dbias.
  Index norm_gradient_part_rows = 16;
  // A result this large would leave the last-level cache before it is read. Storing it past the
  // caches spares reading its lines first.
  Index norm_non_temporal_bytes = 32 << 20;
  // The multiply-adds that take as long as one element's forward pass.
  Index norm_element_work = 8;
};

}  // namespace xdnn::cpu
