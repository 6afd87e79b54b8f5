#include "cpu/kernels/simd/vector.h"

namespace xdnn::cpu {
namespace {

using Bytes = Vector<std::uint8_t>;

XDNN_INLINE Bytes maximum(Bytes a, Bytes b) { return a > b ? a : b; }

XDNN_INLINE Floats maximum(Floats a, Floats b) {
  // The two differ only for zeros of unlike signs, and for NaN.
  const Floats greater = Floats(Words(Simd::max(a, b)) & Words(Simd::max(b, a)));
  return ((a == a) & (b == b)) ? greater : a + b;
}

// Each word holds two bf16, which are the upper halves of floats.
XDNN_INLINE Words maximum(Words a, Words b) {
  const auto upper = [](Words x, Words y) {
    return Words(maximum(Floats(x & 0xffff0000), Floats(y & 0xffff0000))) & 0xffff0000;
  };
  return upper(a, b) | upper(a << 16, b << 16) >> 16;
}

template <class Values>
void pool(Byte* to, const PoolWindow& window) {
  const auto reduce = [&](Index offset, auto read) {
    Values best = read(window.first + offset);
    for (Index row = 0; row < window.rows; ++row) {
      const Byte* line = window.first + row * window.row_stride + offset;
      for (Index pixel = row == 0; pixel < window.pixels; ++pixel)
        best = maximum(best, read(line + pixel * window.bytes));
    }
    return best;
  };
  Index offset = 0;
  for (; offset + kVectorBytes <= window.bytes; offset += kVectorBytes)
    store(to + offset, reduce(offset, [](const Byte* from) { return load<Values>(from); }));
  if (const Index rest = window.bytes - offset) {
    const Values best = reduce(offset, [&](const Byte* from) {
      Values some = {};
      Simd::copy_few(reinterpret_cast<Byte*>(&some), from, rest);
      return some;
    });
    Simd::copy_few(to + offset, reinterpret_cast<const Byte*>(&best), rest);
  }
}

}  // namespace

namespace XDNN_ISA {

PoolMaximum pool_maximum;

void pool_maximum(Byte* to, const PoolWindow& window) {
  if (window.type == DType::kBF16) return pool<Words>(to, window);
  window.type == DType::kF32 ? pool<Floats>(to, window) : pool<Bytes>(to, window);
}

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
