// The kernels for weights in groups, where bytes are multiplied in pairs into 16-bit sums. Those
// would saturate on two full bytes, so each arithmetic keeps its unsigned side small enough.
#include "cpu/kernels/quantized/group_tiles.h"

namespace xdnn::cpu {
namespace {

using Shorts = Vector<std::int16_t>;

// The 16 terms of a half lane reach at most 16 * 15 * 127, so a whole group is summed in 16 bits.
struct NibbleArithmetic {
  using Sums = Shorts;
  static constexpr int kUnrolled = 1;
  static XDNN_INLINE Sums start(const QuantizedGroup&) { return Sums{}; }
  static XDNN_INLINE Sums add(Sums sums, Words weights, Words x) {
    return sums + Simd::multiply_add_bytes(weights, x);
  }
  static XDNN_INLINE Ints finish(Sums sums, const QuantizedGroup& x) {
    return Ints(Simd::add_pairs(sums)) + x.correction;
  }
};

// Takes the offset out of the weights again, so it needs no correction.
struct SignedArithmetic {
  using Sums = Ints;
  static constexpr int kUnrolled = 1;
  static XDNN_INLINE Sums start(const QuantizedGroup&) { return Sums{}; }
  static XDNN_INLINE Sums add(Sums sums, Words weights, Words x) {
    return sums + Ints(Simd::add_pairs(Simd::multiply_add_signed_bytes(weights ^ 0x80808080, x)));
  }
  static XDNN_INLINE Ints finish(Sums sums, const QuantizedGroup&) { return sums; }
};

}  // namespace

namespace XDNN_ISA {

extern const QuantizedKernels kQuantizedKernels =
    quantized_kernels<SignedArithmetic, NibbleArithmetic>("byte pairs");

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
