// What a work-group does with one tile of 64 rows by 64 keys. No score reaches global memory.
//
// The work-items form a square. Each holds a block of 4 by 4 values of a tile. Every product goes
// through two panels in local memory, so any depth works. Reductions along rows use that memory
// too, so sub-groups may have any width: on Alchemist, 16 lanes spill.
// All work-items must call each function of `Tile` together.
#pragma once

#include "gpu/attention/layout.h"
#include "gpu/device/team.h"

namespace xdnn::gpu::attention {

inline constexpr int kSide = 16, kTile = 4 * kSide;

struct Block {
  Float4 rows[4];

  XDNN_DEVICE float& operator[](int i) { return rows[i / 4][i % 4]; }
  XDNN_DEVICE float operator[](int i) const { return rows[i / 4][i % 4]; }

  XDNN_DEVICE void operator+=(const Block& other) {
#pragma unroll
    for (int i = 0; i < 16; ++i) (*this)[i] += other[i];
  }
};

// A bit for each value of a block.
using Flags = unsigned;

XDNN_DEVICE bool has(Flags flags, int i) { return flags >> i & 1; }

// A quad's place in its line depends on the line, so that a transposed write meets every bank.
struct Panel {
  Float4 quads[kTile][kSide];

  XDNN_DEVICE Float4& at(int line, int quad) { return quads[line][quad ^ (line / 4)]; }
};

struct Row {
  Index vector;  // Its place in the arrays like the query, or -1 past the last row.
  Index bias, mask, keep;
  Index first_key, end_key;  // What the window and the lengths allow.
};

struct Memory {
  Panel left, right;
  Row rows[kTile];
  Float4 shares[kSide][kSide];  // Of a reduction.
};

struct Scores {
  Block values;      // -inf past the last row or key.
  Flags real;        // Not past those.
  Flags allowed;     // Real, and not masked.
  bool any_allowed;  // In the whole tile.
};

// What the kernels that use a `Tile` have in common.
struct TileKernelTraits {
  static constexpr int kThreads = kSide * kSide;
  static constexpr bool kManyRegisters = true;
};

// Which side of a tile a matrix's lines belong to.
enum class Side { kRows, kKeys };

class Tile {
 public:
  XDNN_DEVICE Tile(Item item, const Layout& layout)
      : item_(item),
        layout_(layout),
        memory_(*item.local<Memory>()),
        down_(item.thread() / kSide),
        across_(item.thread() % kSide) {}

  XDNN_DEVICE int across() const { return across_; }
  XDNN_DEVICE const Row& row(int i) const { return memory_.rows[4 * down_ + i]; }

  XDNN_DEVICE void move_to_head(Index head) {
    head_ = head, first_key_vector_ = layout_.heads.at(head)[kKey];
  }

  XDNN_DEVICE void move_to_keys(Index first) { first_key_ = first; }

  XDNN_DEVICE void move_to_rows(Index first) {
    first_row_ = first;
    item_.barrier();
    if (item_.thread() < kTile) memory_.rows[item_.thread()] = locate(first + item_.thread());
    item_.barrier();
  }

  XDNN_DEVICE Scores scores() const {
    const Layout& l = layout_;
    Scores s = {};
    const Index key = first_key_ + 4 * across_;
    const int count = int(smaller(l.keys - key, 4));
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      if (count <= 0 || row(i).vector < 0) break;
      s.real |= first_bits(count) << 4 * i;
      s.allowed |= (first_bits(row(i).end_key - key) & ~first_bits(row(i).first_key - key))
                   << 4 * i;
    }
    if (l.mask) s.allowed = read_flags(l.mask, &Row::mask, l.mask_strides.key, s.allowed);
    s.any_allowed = item_.any(s.allowed != 0);
    if (s.any_allowed) s.values = rows_times_keys(l.query, l.key, l.depth);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Float4 bias = {};
      if (l.bias && has(s.real, 4 * i)) bias = read_bias(row(i).bias, key, count);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& score = s.values[4 * i + j];
        score = has(s.allowed, 4 * i + j) ? multiply_add(score, l.scale, bias[j])
                : has(s.real, 4 * i + j)  ? l.fill + (l.bias_after_mask ? bias[j] : 0)
                                          : -kInfinity;
      }
    }
    return s;
  }

  // Combines one value for each of a block's rows with those of the other blocks in these rows.
  // There must be a barrier between two calls.
  template <class Combine>
  XDNN_DEVICE Float4 along_rows(Float4 own, Combine combine) const {
    memory_.shares[down_][across_] = own;
    item_.barrier();
    Float4 all = memory_.shares[down_][0];
#pragma unroll 3
    for (int block = 1; block < kSide; ++block) {
      const Float4 next = memory_.shares[down_][block];
#pragma unroll
      for (int i = 0; i < 4; ++i) all[i] = combine(all[i], next[i]);
    }
    return all;
  }

  // Multiplies by dropout's factors.
  XDNN_DEVICE Block kept(Block block, Flags real) const {
    if (!layout_.keep) return block;
    const Flags flags = read_flags(layout_.keep, &Row::keep, layout_.keep_strides.key, real);
#pragma unroll
    for (int i = 0; i < 16; ++i) block[i] *= has(flags, i) ? layout_.keep_scale : 0;
    return block;
  }

  // The products of the rows' vectors in `a` with the keys' vectors in `b`.
  XDNN_DEVICE Block rows_times_keys(const FloatArray& a, const FloatArray& b, Index depth) const {
    Block sums = {};
#pragma unroll 1
    for (Index column = 0; column < depth; column += kTile) {
      item_.barrier();
      put_transposed(memory_.left, read<Side::kRows>(a, depth, column));
      put_transposed(memory_.right, read<Side::kKeys>(b, depth, column));
      item_.barrier();
      multiply(sums, int(smaller(depth - column, kTile)));
    }
    return sums;
  }

  // Sums over one side of the tile: its vectors in `array`, from `column` on, times `weights`. The
  // result has a line for each position on the other side. Weights that are all 0 save the work,
  // unless they would pass on a NaN.
  template <Side kSummed>
  XDNN_DEVICE Block weighted_sum(const Block& weights, const FloatArray& array, Index depth,
                                 Index column) const {
    item_.barrier();
    kSummed == Side::kKeys ? put_transposed(memory_.left, weights) : put(memory_.left, weights);
    const Block vectors = read<kSummed>(array, depth, column);
    put(memory_.right, vectors);
    bool counts = false;
#pragma unroll
    for (int i = 0; i < 16; ++i) counts |= weights[i] != 0 || !is_finite(vectors[i]);
    const Index lines =
        kSummed == Side::kKeys ? layout_.keys - first_key_ : layout_.rows - first_row_;
    Block sums = {};
    if (item_.any(counts)) multiply(sums, int(smaller(lines, kTile)));
    return sums;
  }

  // Writes such a sum, times a factor.
  template <Side kOwn>
  XDNN_DEVICE void write(const FloatArray& array, Index depth, Index column, Block block,
                         float factor = 1) const {
    column += 4 * across_;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const Float4 v = shift(block.rows, Float4{});
      const Index vector = vector_of<kOwn>(i);
      if (vector < 0 || column >= depth) break;
      array.store(vector * depth + column,
                  {v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor},
                  int(smaller(depth - column, 4)));
    }
  }

  // Lets every work-item see all blocks of a tile.
  XDNN_DEVICE Panel& share(const Block& block) const {
    item_.barrier();
    put(memory_.left, block);
    item_.barrier();
    return memory_.left;
  }

 private:
  static XDNN_DEVICE Flags first_bits(Index count) {
    return (1u << int(larger(smaller(count, 4), 0))) - 1;
  }

  XDNN_DEVICE Row locate(Index query) const {
    const Layout& l = layout_;
    if (query >= l.rows) return {-1, 0, 0, 0, 0, 0};
    const Index member = l.member_count.take(query);
    const auto at = l.members.at(member, l.heads.at(head_));
    Index end = smaller(query + l.right + 1, l.keys);
    if (l.key_lengths) end = smaller(end, global(l.key_lengths)[at[kKeyLength]]);
    if (l.query_lengths && query >= global(l.query_lengths)[at[kQueryLength]]) end = 0;
    return {at[kQuery] + query * l.query_stride,
            at[kBias] + query * l.bias_strides.query,
            at[kMask] + query * l.mask_strides.query,
            at[kKeep] + query * l.keep_strides.query,
            query - l.left,
            end};
  }

  // Those of `wanted` whose boolean is set.
  XDNN_DEVICE Flags read_flags(const Byte* booleans, Index Row::* start, Index stride,
                               Flags wanted) const {
    Flags flags = 0;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const Byte* own = global(booleans) + row(i).*start + (first_key_ + 4 * across_) * stride;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (has(wanted, 4 * i + j)) flags |= Flags(own[j * stride] != 0) << (4 * i + j);
      }
    }
    return flags;
  }

  XDNN_DEVICE Float4 read_bias(Index start, Index key, int count) const {
    if (layout_.bias_strides.key) return layout_.bias.load(start + key, count);
    const float value = layout_.bias.load(start);
    return {value, value, value, value};
  }

  // For line i of this work-item's block, or -1 past the end.
  template <Side kOwn>
  XDNN_DEVICE Index vector_of(int i) const {
    if constexpr (kOwn == Side::kRows) {
      return row(i).vector;
    } else {
      const Index key = first_key_ + 4 * down_ + i;
      return key < layout_.keys ? first_key_vector_ + key * layout_.key_stride : -1;
    }
  }

  // 64 columns of a side's vectors, with zeros past the ends.
  template <Side kOwn>
  XDNN_DEVICE Block read(const FloatArray& array, Index depth, Index column) const {
    column += 4 * across_;
    Block block = {};
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const Index vector = vector_of<kOwn>(i);
      shift(block.rows, vector < 0 || column >= depth
                            ? Float4{}
                            : array.load(vector * depth + column, int(smaller(depth - column, 4))));
    }
    return block;
  }

  XDNN_DEVICE void put(Panel& panel, const Block& block) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) panel.at(4 * down_ + i, across_) = block.rows[i];
  }

  XDNN_DEVICE void put_transposed(Panel& panel, const Block& block) const {
#pragma unroll
    for (int j = 0; j < 4; ++j)
      panel.at(4 * across_ + j, down_) = {block[j], block[4 + j], block[8 + j], block[12 + j]};
  }

  // Both passes sum in this order, so the backward pass gets the forward pass's scores bit for bit.
  XDNN_DEVICE void multiply(Block& sums, int lines) const {
#pragma unroll 2
    for (int line = 0; line < lines; ++line) {
      const Float4 a = memory_.left.at(line, down_), b = memory_.right.at(line, across_);
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i] = multiply_add(a[i / 4], b[i % 4], sums[i]);
    }
  }

  Item item_;
  const Layout& layout_;
  Memory& memory_;
  int down_, across_;
  Index head_ = 0, first_key_vector_ = 0, first_row_ = 0, first_key_ = 0;
};

// A work-group writes one *slab* of 64 columns, for one tile of rows or keys of one head.
struct Grid {
  Divisor64 slabs, tiles;
  Index groups;

  Grid(Index heads, Index lines, Index columns)
      : slabs(ceil_div(columns, kTile)),
        tiles(ceil_div(lines, kTile)),
        groups(heads * ceil_div(lines, kTile) * slabs.value()) {}

  struct Place {
    Index head, first_line, column;
  };

  XDNN_DEVICE Place locate(Item item) const {
    Index index = item.group();
    const Index column = slabs.take(index) * kTile, first_line = tiles.take(index) * kTile;
    return {index, first_line, column};
  }
};

void run_backward(const Attention& problem, Stream& stream);

}  // namespace xdnn::gpu::attention
