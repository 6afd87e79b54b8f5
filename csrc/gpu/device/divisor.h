// Division by a number that the host knows, without a division on the device.
#pragma once

#include <bit>

#include "gpu/device/platform.h"

namespace xdnn::gpu {

// Divides any index from 0 to 2^63 - 1 by a multiplication (Granlund and Montgomery, 1994).
class Divisor64 {
 public:
  explicit Divisor64(Index value = 1)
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
    index = Index((multiply_high(std::uint64_t(whole), factor_) + whole) >> shift_);
    return whole - index * value_;
  }

 private:
  Index value_, shift_;
  std::uint64_t factor_ = 0;
};

// The same for numbers below 2^31, in a fifth of the instructions.
struct Divisor32 {
  int value = 1;
  unsigned multiplier = 1, shift = 0;

  Divisor32() = default;
  Divisor32(Index divisor) : value(int(divisor)) {
    while (Index{1} << shift < divisor) ++shift;
    multiplier = unsigned((((Index{1} << shift) - divisor) << 32) / divisor + 1);
  }

  XDNN_DEVICE int quotient(int n) const {
    return int((multiply_high(unsigned(n), multiplier) + n) >> shift);
  }

  XDNN_DEVICE int take(int& n) const {
    const int rest = quotient(n), digit = n - rest * value;
    n = rest;
    return digit;
  }
};

}  // namespace xdnn::gpu
