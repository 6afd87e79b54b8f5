#include "cpu/attention/products.h"

namespace xdnn::cpu::attention {
namespace {

// More lines than this would push one another out of the cache.
constexpr Index kMostPrefetches = 4096;

constexpr Index kSegmentTerms = 64;

}  // namespace

Products::Products(const Plan& plan, Arena& arena)
    : routines_(plan.routines),
      tuning_(*plan.tuning),
      kernel_(*plan.microkernel),
      pack_(kernel_.depth_pack) {
  const Index columns = padded(larger(plan.depth, plan.value_depth));
  staged_ = arena.take(kCellKeys, words(columns));
  if (in_bf16()) pairs_ = arena.take(kMaxTileQueries / 2, columns);
  lines_.reserve(kMostPrefetches);
  if (kernel_.acquire) kernel_.acquire();
}

Products::~Products() {
  if (kernel_.release) kernel_.release();
}

void Products::copy(Rows to, const Matrix& x, Index rows, Index columns) const {
  const Index bytes = columns * size_of(kernel_.a_type);
  const Index padding = round_up(larger(bytes, 1), kMaxVectorBytes) - bytes;
  routines_.convert(to, kernel_.a_type, x, rows, columns);
  if (padding == 0) return;
  for (Index row = 0; row < rows; ++row) std::memset(to[row] + bytes, 0, padding);
}

void Products::pack(Rows as_b, Rows transposed_as_b, const Matrix& x, Index rows, Index columns) {
  // A cell at a time, which stays in the first-level cache between the copy and its rearrangement.
  const bool is_direct = as_b.data && !in_bf16();
  for (Index first = 0; first < rows; first += kCellKeys) {
    const Index count = smaller(kCellKeys, rows - first);
    const Rows cell = is_direct ? moved(as_b, first) : staged_;
    copy(cell, x.at(first, 0), count, columns);
    clear(moved(cell, count), kCellKeys - count, words(columns));
    if (as_b.data && !is_direct) {
      routines_.interleave(moved(as_b, first / 2), cell.data, cell.stride, kCellKeys,
                           round_up(columns, kMaxVectorBytes / 4), 2);
    }
    if (transposed_as_b.data) {
      routines_.transpose(moved(transposed_as_b, 0, first), cell.data, cell.stride, kCellKeys,
                          words(columns), 4);
    }
  }
}

void Products::transpose(Rows to, Rows x, Index rows, Index columns) {
  // The fast way of transposing takes at least a vector's worth of rows.
  const Index word_rows = round_up(words(rows), kMaxVectorBytes / 4);
  if (in_bf16()) {
    routines_.interleave(pairs_, x.data, x.stride, rows, round_up(columns, kMaxVectorBytes / 4), 2);
    x = pairs_;
  }
  const Index filled = ceil_div(rows, pack_);
  clear(moved(x, filled), word_rows - filled, columns);
  routines_.transpose(to, x.data, x.stride, word_rows, columns, 4);
}

void Products::multiply(Rows c, Rows a, Rows b, Index rows, Index columns, Index terms,
                        bool accumulate) {
  const Block block = {0, 0, padded(terms)};
  const Byte* a_runs[kMaxTileRows];
  Byte* c_runs[kMaxTileRows];
  Tile tile = {};
  tile.a = a_runs, tile.a_run_stride = a.stride;
  tile.b_stride = b.stride, tile.panel_stride = 4 * kernel_.columns;
  tile.c = c_runs, tile.c_run_stride = c.stride;
  tile.blocks = &block, tile.block_count = 1;
  tile.accumulate = accumulate;
  const Index panel_bytes = tile.panel_stride * block.depth / pack_;
  const Index held = larger(tuning_.held_bytes / panel_bytes, 1) * kernel_.columns;
  const Index run = kernel_.row_run, tile_runs = kernel_.rows / run;
  for (Index column = 0; column < columns; column += held) {
    tile.b = b.data + 4 * column;
    tile.columns = smaller(held, columns - column);
    const Index share =
        ceil_div(kernel_.rows * tile.columns * block.depth, tuning_.work_per_prefetch);
    for (Index row = 0; row < rows;) {
      for (tile.runs = 0; tile.runs < tile_runs && row < rows; ++tile.runs, row += run)
        a_runs[tile.runs] = a[row], c_runs[tile.runs] = c[row] + 4 * column;
      tile.prefetches = lines_.data() + next_line_;
      tile.prefetch_count = smaller(share, Index(lines_.size()) - next_line_);
      next_line_ += tile.prefetch_count;
      kernel_.run(tile);
    }
  }
}

void Products::multiply_in_segments(Rows c, Rows a, Rows b, Index rows, Index columns, Index terms,
                                    bool accumulate) {
  const Index segment = in_bf16() ? terms : kSegmentTerms;
  Index first = 0;
  do {
    multiply(c, moved(a, 0, first), moved(b, first), rows, columns, smaller(segment, terms - first),
             accumulate || first > 0);
  } while ((first += segment) < terms);
}

void Products::multiply_in_place(Rows c, Rows a, const Matrix& b, Index rows, Index columns,
                                 Index terms, bool accumulate) const {
  if (!accumulate) clear(c, rows, round_up(columns, kMaxVectorBytes / 4));
  if (columns == 0 || terms == 0) return;
  for (Index row = 0; row < rows; row += kMatvecRows) {
    routines_.matvec(
        {moved(a, row), moved(c, row), b, smaller(kMatvecRows, rows - row), terms, columns, false});
  }
}

void Products::prefetch(const Matrix& x, Index rows, Index columns) {
  if (next_line_ == Index(lines_.size())) cancel_prefetches();
  const Index bytes = columns * size_of(x.type), stride = x.row_stride * size_of(x.type);
  const Index row_lines = larger(ceil_div(bytes, 64), 1), count = Index(lines_.size());
  rows = smaller(rows, (kMostPrefetches - count) / row_lines);
  lines_.resize(count + rows * row_lines);
  const Byte** line = lines_.data() + count;
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < row_lines; ++i) {
      *line++ = x.data + row * stride + 64 * i;
      asm("");  // Rows are too short to repay vectorizing this.
    }
  }
}

}  // namespace xdnn::cpu::attention
