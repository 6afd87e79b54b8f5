// Dropout's random bits: Philox4x32-10 (Salmon et al., SC 2011) on an element's index.
#pragma once

#include "common/types.h"

namespace xdnn {

// Replaces a counter by its four random words. `Word` is uint32_t or a vector of them, and
// `multiply_high(word, factor)` gives the upper half of their 64-bit product.
template <class Word, class MultiplyHigh>
XDNN_INLINE void philox(Word (&words)[4], std::uint32_t key0, std::uint32_t key1,
                        MultiplyHigh multiply_high) {
  constexpr std::uint32_t kFirst = 0xD2511F53, kSecond = 0xCD9E8D57;
  for (int round = 0; round < 10; ++round) {
    const Word first = words[0], second = words[2];
    words[0] = multiply_high(second, kSecond) ^ words[1] ^ key0;
    words[1] = second * kSecond;
    words[2] = multiply_high(first, kFirst) ^ words[3] ^ key1;
    words[3] = first * kFirst;
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
}

// An element is kept if its word is at least this. For a rate below 1.
XDNN_INLINE std::uint32_t dropout_threshold(float rate) {
  return rate > 0 ? static_cast<std::uint32_t>(rate * 0x1p32f) : 0;
}

}  // namespace xdnn
