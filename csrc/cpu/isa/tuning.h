// The block sizes and thresholds of the loops. Each row of the table of instruction sets names one
// such record. Winograd's cost model is in cpu/convolution/winograd/costs.cc, and the limits that
// bound rounding errors are in cpu/gemm/long_sums.h.
//
// The values that cut K also decide the order of additions, so changing them changes the last bits
// of results.
#pragma once

#include "common/types.h"

namespace xdnn::cpu {

// cpu/attention/plan.h explains the terms.
struct AttentionTuning {
  // The most queries of a head for which its keys are read in place.
  Index few_queries = 8;
  // The keys in a chunk then.
  Index few_queries_chunk_keys = 256;
  // The most keys in any other chunk, up to 1024.
  Index chunk_keys = 512;

  // Calls are cut into about this many tasks, where the cut changes the order of additions.
  Index tasks = 64;
  // The most rows in a block, up to 128, and keys in a tile.
  Index forward_block_rows = 48, forward_tile_keys = 256;
  Index backward_block_rows = 48, backward_tile_keys = 256;
  // The most rows that the forward pass takes through one packed chunk.
  Index span_rows = 1024;
  // The rows of a block whose scores the backward pass computes at once. An even number of tiles.
  Index strip_rows = 48;
  // The most of B that all rows of A go past before the next columns, so that it stays cached.
  Index held_bytes = 16 << 10;
  // The multiply-adds between two prefetches.
  Index work_per_prefetch = 2048;
};

struct Tuning {
  // ---- Packing
  // The longest chunk of K, in bytes of one column of packed B. A longer one would let rounding
  // errors grow.
  Index max_chunk_bytes = 8192;
  // A packed block with fewer columns would reread A too often.
  Index min_packed_columns = 64;
  Index max_packed_columns = 1024;

  // ---- Sharing work between threads
  // Finishing and storing one element of a result takes as long as this many multiply-adds.
  double work_per_result = 16;
  // Reading one element of a matmul's factor takes as long as this many.
  double work_per_input = 4;
  // A task is not made narrower than this to get more tasks.
  Index min_task_columns = 32;
  // A task is not made shorter than this many register tiles.
  Index min_task_tiles = 4;
  // N is split before M if each thread would get fewer rows than this many times its columns.
  Index rows_per_column = 4;

  // ---- Prefetching
  // In inference, a layer's input and result of up to this many bytes together are taken to be in a
  // cache, since the layers before have just used that memory. Prefetching them then only costs.
  Index warm_bytes = 8 << 20;

  // ---- Weights that were packed before the call
  // For one thread, fetching a weight takes as long as reading or writing this many values in
  // another core's cache. It grows with the root of the threads that share the memory.
  double fetching_cost = 0.35;
  // The share of the second-level cache in which a block of them outlasts a task.
  double weights_cache_share = 0.6;
  // The fewest multiply-adds in a task if it does, and the fewest rows if not.
  Index min_task_work = 1 << 16;
  Index min_fetching_rows = 48;
  // The next block is prefetched during at most so many rows.
  Index prefetching_rows = 128;

  // ---- Elementwise
  // The most columns in a block.
  Index elementwise_columns = 1024;
  // The values in a block, which stays in the first-level cache.
  Index elementwise_block = 4096;
  Index elementwise_task_blocks = 16;

  // ---- Matmul
  // The height, in register tiles, of a band of A whose copy stays in the cache beside B.
  Index band_tiles = 8;
  // The same for the much taller tiles of AMX.
  Index band_tiles_with_runs = 2;
  // Replaces `min_packed_columns` where A is transposed, which is done again for each block.
  Index min_transposing_columns = 192;
  // Packing an element takes as long as reading this many in place.
  double packing_cost = 1.5;
  // The same for transposing one of A, which has been prefetched.
  double transposing_cost = 1.5;
  // A worker joins another's block of B only if this many tiles of rows are left.
  Index min_joined_tiles = 8;
  Index min_joined_tiles_with_runs = 3;
  // A product that transposes A is cut into this many parts if K is as long as the result is wide.
  double parts_of_a_cube = 1.2;
  Index max_parts = 64;
  Index min_part_depth = 512;
  // The most rows in a task when K is one chunk.
  Index task_rows = 512;
  // The most rows in a task when K has several chunks.
  Index chunked_task_rows = 2048;
  // The most sums that such a task keeps from one chunk to the next.
  Index chunked_task_sums = 1 << 19;
  // K is split into parts if the result has few square blocks of this side.
  Index split_k_block = 128;

  // ---- Matmul without packing
  // B is read in place, once for every `kMatvecRows` rows, if that takes at most this many passes.
  Index matvec_passes = 4;
  // The same where packing would allow a much faster microkernel.
  Index matvec_passes_with_vnni_or_amx = 2;
  // If K or N is below this, only one pass is allowed.
  Index matvec_small_side = 64;
  // How many rows of a row-major B stay cached for all passes.
  Index matvec_row_block = 32;
  // How many columns of a column-major B do.
  Index matvec_column_block = 16;
  // The sums of one pass, which stay in the first-level cache.
  Index matvec_task_sums = 4096;
  // K is split to get this many tasks, within the two limits below.
  Index matvec_tasks = 16;
  // The least of B that a part reads.
  Index matvec_part_bytes = 1 << 18;
  // The least of B that a part reads for each sum that it writes.
  Index matvec_part_bytes_per_sum = 128;

  // ---- Convolution and data gradient
  // The most outputs in a task.
  Index box_pixels = 1024;
  // A box shrinks to fit the cache, but not below this many register tiles.
  Index min_cached_box_tiles = 32;
  // If K has several chunks, the weights are packed again for each box. Boxes should then be large,
  // so their window may exceed the cache up to this size.
  Index chunked_window_bytes = 2 << 20;
  // Replaces `rows_per_column` when the weights are chunked.
  Index chunked_rows_per_column = 8;
  // A group with fewer bytes of channels is read faster from a compact copy.
  Index min_group_bytes_in_place = 128;
  // A small window is mostly halo: pixels that its neighbours copy too. So it may exceed the cache
  // to hold this many times the inputs of one output.
  Index min_window_kernels = 4;
  // The largest window that this allows.
  Index max_halo_window_bytes = 4 << 20;
  // An unchunked box is halved to even out the threads' loads, but not below this many outputs.
  Index min_fine_box_pixels = 96;
  // With packed weights, boxes of up to so many pixels are cut further only to give all threads
  // even shares. Smaller ones leave short tiles at the image's edges, which wait for the weights.
  Index max_even_box_pixels = 64;

  // ---- Chains of convolutions
  // The share of the second-level cache that the rows of a band take, in all layers together.
  double band_cache_share = 0.45;
  // Each band is planned anew, which costs more in a smaller one than leaving that cache does.
  Index min_band_bytes = 1280 << 10;

  // ---- Sliding depthwise kernels
  // The channels in a box. It has fewer than the most only if tasks are few.
  Index sliding_max_channels = 256;
  Index sliding_min_channels = 32;
  // The most if nothing is prefetched. The processor follows whole pixels better by itself.
  Index sliding_warm_channels = 1024;
  // The most values in the lines that one line of outputs reads, and the next.
  Index sliding_values = 1 << 15;
  Index sliding_box_rows = 7;
  // A weight gradient's sums are split to get this many tasks, if a part keeps so many pixels.
  Index sliding_gradient_tasks = 256;
  Index sliding_part_pixels_per_tap = 8;

  // ---- Winograd
  // The longest chunk of K, for tiles along one axis and along two.
  Index winograd_chunk[2] = {256, 64};
  // The most that a thread keeps of one transformed operand for its next tasks.
  Index winograd_held_bytes = 5 << 19;
  // The fewest and the most rows of A, or columns of B, that are worth keeping so.
  Index winograd_min_held_lines = 32, winograd_max_held_lines = 128;
  // The fewest in a block of the other operand.
  Index winograd_min_moving_lines = 36;
  // The side of a block if neither operand is kept.
  Index winograd_unheld_lines = 96;
  // The side of a block of a weight gradient that repays the transforms of its two operands, for
  // tiles along one axis and along two.
  Index winograd_gradient_lines[2] = {192, 96};
  // A weight gradient's K is split to get this many tasks.
  Index winograd_gradient_tasks = 16;

  // ---- Weight gradient
  // Taps times channels in a block: enough to repay transposing y.
  Index gradient_columns = 384;
  // The same if x is copied, and not read in place.
  Index gradient_staged_columns = 1024;
  // K is split to get this many tasks, in parts of at least so many pixels.
  Index gradient_tasks = 64;
  Index gradient_part_pixels = 768;
  Index gradient_min_channels = 32;
  // Features in a block: enough to repay gathering x.
  Index gradient_features = 256;
  // A block with fewer features or columns is not halved to get more tasks.
  Index gradient_min_split_features = 64;
  Index gradient_min_split_columns = 384;
  // Narrow groups share a block up to this many channels.
  Index gradient_group_channels = 64;
  // Columns in a block of a grouped kernel: few enough that the pixels in use stay in the
  // first-level cache.
  Index gradient_grouped_columns = 128;
  Index gradient_depthwise_groups = 256;
  // The most pixels in a box, in bytes of one feature. AMX takes twice as many.
  Index gradient_box_bytes = 1024;
  Index gradient_depthwise_min_pixels = 128;
  Index gradient_depthwise_max_pixels = 512;

  // ---- Attention
  AttentionTuning attention;
  // The same for AMX.
  AttentionTuning attention_with_runs = {.few_queries = 4,
                                         .forward_block_rows = 32,
                                         .backward_block_rows = 64,
                                         .strip_rows = 32,
                                         .held_bytes = 64 << 10,
                                         .work_per_prefetch = 8192};

  // ---- Norms
  // The elements in a block of rows, which stays in the first-level cache from the pass that
  // measures it to the pass that writes it.
  Index norm_block_elements = 2048;
  // The most columns that are summed in f32.
  Index norm_piece_columns = 4096;
  // A longer row is always split between tasks: it would not stay in the cache beside its scale and
  // gradients.
  Index norm_whole_row_columns = 1 << 18;
  // A row of at most this length is never split.
  Index norm_unsplit_columns = 8192;
  // Rows between those two lengths are split if they would make fewer tasks than this.
  Index norm_few_tasks = 16;
  // The rows that share a scale are split to get this many tasks, within the two limits below.
  Index norm_tasks = 64;
  // The fewest elements in such a task.
  Index norm_task_elements = 8192;
  // The same in the forward pass, whose tasks leave no sums.
  Index norm_forward_task_elements = 2048;
  // Tasks that leave sums get this many rows, unless they would be fewer than `norm_few_tasks`.
  Index norm_rows_for_sums = 256;
  // The fewest rows in one, which repay its separate sums for dscale and dbias.
  Index norm_gradient_part_rows = 16;
  // A result this large would leave the last-level cache before it is read. Storing it past the
  // caches spares reading its lines first.
  Index norm_non_temporal_bytes = 32 << 20;
  // The multiply-adds that take as long as one element's forward pass.
  Index norm_element_work = 64;

  // ---- Batch norm and group norm
  Index channel_prefetch_bytes = 2048;
  // Pixels are folded into rows of at most this many columns.
  Index channel_folded_columns = 1024;
  // A part has up to twice the most rows, which bounds its chains of additions in f32.
  Index channel_fewest_rows = 24, channel_most_rows = 512;
  // Narrower strips are read much more slowly.
  Index channel_strip_bytes = 2048;
};

}  // namespace xdnn::cpu
