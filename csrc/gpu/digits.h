// How a kernel turns a flat index over several axes into a place, without dividing.
#pragma once

#include <bit>
#include <initializer_list>
#include <vector>

#include "gpu/products.h"
#include "gpu/upload.h"

namespace xdnn::gpu {

// Divides any index from 0 to 2^63 - 1 by a multiplication (Granlund and Montgomery, 1994).
class Divisor {
 public:
  explicit Divisor(Index value = 1)
      : value_(larger(value, 1)), shift_(std::bit_width(std::uint64_t(value_ - 1))) {
    // 2^64 (2^shift - value) / value, by long division.
    std::uint64_t rest = (std::uint64_t{1} << shift_) - value_;
    for (int bit = 0; bit < 64; ++bit) {
      const bool set = (rest *= 2) >= std::uint64_t(value_);
      factor_ = 2 * factor_ + set;
      rest -= set ? value_ : 0;
    }
    ++factor_;
  }

  XDNN_INLINE Index value() const { return value_; }

  // Returns the remainder, and leaves the quotient in `index`.
  XDNN_DEVICE Index take(Index& index) const {
    const Index whole = index;
    index = Index((multiply_high(whole, factor_) + whole) >> shift_);
    return whole - index * value_;
  }

 private:
  Index value_, shift_;
  std::uint64_t factor_ = 0;
};

struct Digit {
  Divisor size;
  Place step;
};

// Axes in device memory, so there may be any number.
struct Digits {
  const Digit* digits;
  int length;
  Index count;

  // Advances `place` by the low digits of `index`, and leaves the others there.
  XDNN_DEVICE void take(Index& index, Place& place) const {
    const Digit* table = global(digits);
#pragma unroll 1
    for (int i = 0; i < length; ++i) place.advance(table[i].step, table[i].size.take(index));
  }

  XDNN_DEVICE Place at(Index index, Place place = {}) const {
    take(index, place);
    return place;
  }
};

// Puts lists of axes on the device, with one upload for all.
inline std::vector<Digits> upload_digits(std::initializer_list<const Axes*> lists, Stream& stream) {
  std::vector<Digit> table;
  for (const Axes* axes : lists) {
    for (const Axis& axis : *axes) table.push_back({Divisor(axis.size), axis.step});
  }
  Digit* next = stream.scratch<Digit>(table.size());
  upload(reinterpret_cast<Byte*>(next),
         {reinterpret_cast<const Byte*>(table.data()), table.size() * sizeof(Digit)}, stream);
  std::vector<Digits> uploaded;
  for (const Axes* axes : lists) {
    uploaded.push_back({next, int(axes->size()), count(*axes)});
    next += axes->size();
  }
  return uploaded;
}

}  // namespace xdnn::gpu
