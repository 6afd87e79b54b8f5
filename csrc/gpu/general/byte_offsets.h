// Zero points for a matrix unit, which multiplies signed bytes as they are.
//
// With bytes a and b, and their lines' offsets p and q, modulo 2^32:
//   sum((a - p) (b - q)) = sum(a b) - q sum(a) - p (sum(b) - depth q)
#pragma once

#include "gpu/general/tile_loop.h"

namespace xdnn::gpu {

// It lies in local memory. `lhs` and `rhs` are the loaders, and all work-items call each function.
template <int kRows, int kColumns, int kThreads>
class ByteOffsets {
  using Word = std::uint32_t;
  using Quad = Pack<Word, 4>;

 public:
  XDNN_DEVICE void clear(Item item) {
    for (int i = item.thread(); i < kRows; i += kThreads) rows_.clear(i);
    for (int i = item.thread(); i < kColumns; i += kThreads) columns_.clear(i);
  }

  // Adds one step's panels to the totals. A barrier must follow `clear`.
  template <class Stage, class Lhs, class Rhs>
  XDNN_DEVICE void add(Item item, Stage& stage, Directions along_depth, const Lhs& lhs,
                       const Rhs& rhs) {
    if (rhs.has_offsets) rows_.add(item, stage.lhs, along_depth.lhs);
    if (lhs.has_offsets) columns_.add(item, stage.rhs, along_depth.rhs);
  }

  // Comes after the last step, and a barrier before `remove`.
  template <class Lhs, class Rhs>
  XDNN_DEVICE void finish(Item item, const Lhs& lhs, const Rhs& rhs, Word depth) {
    if (!lhs.has_offsets && !rhs.has_offsets) return;
    item.barrier();
    for (int i = item.thread(); i < kRows; i += kThreads) rows_.finish(i, lhs.nearest(i), 0);
    for (int i = item.thread(); i < kColumns; i += kThreads)
      columns_.finish(i, rhs.offset(i), depth * rhs.offset(i));
  }

  XDNN_DEVICE void remove(Pack<std::int32_t, 4>& sums, int row, int column) const {
    const Word a = rows_.shares[0][row], p = rows_.shares[1][row];
    const Quad b = reinterpret_cast<const Quad&>(columns_.shares[0][column]);
    const Quad q = reinterpret_cast<const Quad&>(columns_.shares[1][column]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] -= q[i] * a + p * b[i];
  }

 private:
  template <int kLines>
  struct Totals {
    // Four shares of each line's total. After `finish`, the total and the offset.
    alignas(Quad) Word shares[4][kLines];

    XDNN_DEVICE void clear(int line) {
      shares[0][line] = shares[1][line] = shares[2][line] = shares[3][line] = 0;
    }

    // It reads four bytes at a time. The even and the odd ones, made unsigned, are summed in 16
    // bits.
    template <class Panel>
    XDNN_DEVICE void add(Item item, Panel& panel, bool along_depth) {
      constexpr unsigned kWords = Panel::kDepth / 4;
      for (unsigned i = item.thread(); i < kLines; i += kThreads) {
        Word even = 0, odd = 0;
        const auto add_word = [&](const std::int8_t& bytes) {
          const Word word = reinterpret_cast<const Word&>(bytes) ^ 0x80808080;
          even += word & 0x00ff00ff, odd += word >> 8 & 0x00ff00ff;
        };
        if (!along_depth && Panel::run(false) >= 4) {
          const unsigned first = i % (kLines / 4) * 4, share = i / (kLines / 4);
#pragma unroll
          for (unsigned k = 0; k < kWords; ++k)
            add_word(panel.at(first, share * kWords + k, false));
          const Word sums[] = {even & 0xffff, odd & 0xffff, even >> 16, odd >> 16};
#pragma unroll
          for (int j = 0; j < 4; ++j) shares[share][first + j] += sums[j] - 128 * kWords;
        } else {
#pragma unroll 4
          for (unsigned k = 0; k < kWords; ++k) add_word(panel.at(i, 4 * k, true));
          shares[0][i] += ((even + odd) & 0xffff) + ((even + odd) >> 16) - 4 * 128 * kWords;
        }
      }
    }

    XDNN_DEVICE void finish(int line, Word offset, Word less) {
      shares[0][line] += shares[1][line] + shares[2][line] + shares[3][line] - less;
      shares[1][line] = offset;
    }
  };

  Totals<kRows> rows_;
  Totals<kColumns> columns_;
};

}  // namespace xdnn::gpu
