// Attention's products of small matrices, on the usual microkernels.
//
// All operands are plain rows of 4-byte words. In bf16 a word holds two neighbours along the sum:
// two columns of A, or two rows of B.
#pragma once

#include <cstring>
#include <forward_list>
#include <utility>
#include <vector>

#include "cpu/attention/plan.h"
#include "cpu/runtime/memory.h"

namespace xdnn::cpu::attention {

inline Rows moved(Rows rows, Index row, Index words = 0) {
  return {rows.data ? rows[row] + 4 * words : nullptr, rows.stride};
}

// Hands out a worker's many buffers from a few large ones, since a thread's pool keeps only a few.
class Arena {
 public:
  // Rows of words, with room for whole tiles of any microkernel.
  Rows take(Index rows, Index words) {
    const Index stride = spread_stride(4 * words), bytes = round_up(rows, kMaxTileRows) * stride;
    if (bytes > left_) {
      left_ = larger(bytes, kPieceBytes);
      next_ = pieces_.emplace_front().reserve(left_);
    }
    left_ -= bytes;
    return {std::exchange(next_, next_ + bytes), stride};
  }

 private:
  static constexpr Index kPieceBytes = 768 << 10;

  std::forward_list<Scratch> pieces_;
  Byte* next_ = nullptr;
  Index left_ = 0;
};

inline void clear(Rows rows, Index count, Index words) {
  for (Index row = 0; row < count; ++row) std::memset(rows[row], 0, 4 * words);
}

// Each thread needs one: it sets up and releases that thread's AMX registers.
class Products {
 public:
  Products(const Plan& plan, Arena& arena);
  Products(const Products&) = delete;
  ~Products();

  bool in_bf16() const { return pack_ == 2; }
  // The terms of a sum, with the zeros that the microkernel needs after them.
  Index padded(Index terms) const { return round_up(larger(terms, 1), kernel_.depth_step); }
  Index words(Index terms) const { return padded(terms) / pack_; }
  // The word that a term is in.
  Index word_of(Index term) const { return term / pack_; }

  // These pack a matrix X, and pad it with zeros.
  // X as A.
  void copy(Rows to, const Matrix& x, Index rows, Index columns) const;
  // X as B, and its transpose as B. Either may lack data.
  void pack(Rows as_b, Rows transposed_as_b, const Matrix& x, Index rows, Index columns);
  // From X as A to its transpose as A. It may overwrite the padding rows of X.
  void transpose(Rows to, Rows x, Index rows, Index columns);

  // c (+)= a b
  void multiply(Rows c, Rows a, Rows b, Index rows, Index columns, Index terms, bool accumulate);
  // The same with short chains of additions in f32, which err less where the terms have a mean.
  // The exponential magnifies the scores' error, and the backward pass the output's.
  void multiply_in_segments(Rows c, Rows a, Rows b, Index rows, Index columns, Index terms,
                            bool accumulate);
  // The same for a few rows in f32, with b read in place.
  void multiply_in_place(Rows c, Rows a, const Matrix& b, Index rows, Index columns, Index terms,
                         bool accumulate) const;

  // The next products prefetch these rows, after any that are still waiting.
  void prefetch(const Matrix& x, Index rows, Index columns);
  void cancel_prefetches() { lines_.clear(), next_line_ = 0; }

 private:
  const Routines& routines_;
  const AttentionTuning& tuning_;
  const Microkernel& kernel_;
  const Index pack_;
  Rows staged_ = {}, pairs_ = {};
  std::vector<const Byte*> lines_;
  Index next_line_ = 0;
};

}  // namespace xdnn::cpu::attention
