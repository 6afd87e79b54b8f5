// Where the elements of a tile's factors lie, in a form that costs a few instructions to follow.
//
// An element's offset and position are the sums of its line's and its term's along K. All of its
// positions share one word, as fields of bits, so one test covers every padded axis. A field holds
// its position plus half its range: its top bit is set if the position is not negative, and is
// clear after subtracting the limit if the position is below that. The word's top bit is a field
// too, which is set for the terms within the sum.
#pragma once

#include <optional>

#include "gpu/device/divisor.h"
#include "gpu/general/products.h"

namespace xdnn::gpu {

// `Word` is an unsigned integer of 32 or 64 bits. Both members wrap around.
template <class Word>
struct alignas(2 * sizeof(Word)) Reach {
  static constexpr Word kWithinSum = Word{1} << (8 * sizeof(Word) - 1);
  Word offset, position;
};

// The fields of a word.
struct Bounds {
  std::uint64_t limits, top_bits;

  template <class Word>
  XDNN_DEVICE bool contain(Word position) const {
    return ((~position | (position - Word(limits))) & Word(top_bits)) == 0;
  }
};

// A product in whose places `position[0]` holds the fields of all padded axes.
struct PackedProduct : Product {
  Bounds bounds;
};

// Gives nothing if the product does not fit such words, or with 32 bits a `ShortAxisTable`.
std::optional<PackedProduct> pack_positions(const Product& product, int word_bits);

// An `AxisTable` for the usual products, whose places fit 32 bits. It is part of a kernel's
// arguments, so it needs no upload and no loads.
class ShortAxisTable {
 public:
  static constexpr int kMostAxes = 4;
  Index count;

  explicit ShortAxisTable(const Axes& axes);

  XDNN_DEVICE Place at(Index wide_index, const Place& start = {}) const {
    int index = int(wide_index);
    Word lhs = Word(start.lhs), rhs = Word(start.rhs);
    Word lhs_zero = Word(start.lhs_zero), rhs_zero = Word(start.rhs_zero);
    Word result = Word(start.result), position = Word(start.position[0]);
    const auto take = [&](const Entry& axis) __attribute__((always_inline)) {
      const Word steps = axis.size.take(index);
      lhs += steps * axis.lhs, rhs += steps * axis.rhs, result += steps * axis.result;
      lhs_zero += steps * axis.lhs_zero, rhs_zero += steps * axis.rhs_zero;
      position += steps * axis.position;
    };
    take(entries_[0]);
    if (!kSkipsUnusedAxes || entries_[0].size.value != count)
      take(entries_[1]), take(entries_[2]), take(entries_[3]);
    return {lhs, rhs, lhs_zero, rhs_zero, result, {position, 0, 0}};
  }

 private:
  using Word = std::uint32_t;

  // The branch keeps NVIDIA's GPUs from overlapping these instructions with others. Without it,
  // Intel's spill.
#ifdef __CUDACC__
  static constexpr bool kSkipsUnusedAxes = false;
#else
  static constexpr bool kSkipsUnusedAxes = true;
#endif

  struct Entry {
    Divisor32 size;  // 1 for an unused axis.
    Word lhs = 0, rhs = 0, lhs_zero = 0, rhs_zero = 0, result = 0, position = 0;
  };

  Entry entries_[kMostAxes];
};

}  // namespace xdnn::gpu
