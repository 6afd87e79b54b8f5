// The usual chains of steps, for a work-item that finishes the same four columns of many rows. It
// keeps their operands in registers, whereas the epilogue's interpreter reads them for each quad.
#pragma once

#include <bit>

#include "gpu/device/epilogue.h"
#include "gpu/device/floats.h"

namespace xdnn::gpu {

// A value for each column, or one for all.
struct ColumnOperand {
  const Byte* data = nullptr;
  DType type = DType::kF32;
  int stride = 0;

  XDNN_DEVICE Float4 at(Index column, float absent) const {
    if (!data) return {absent, absent, absent, absent};
    // Intel's compiler would keep in memory whatever object a call writes its result to.
    const Float4 v = gather_call(data, type, column * stride, stride, 4);
    return {v[0], v[1], v[2], v[3]};
  }
};

// relu((v + bias) * scale * second_scale + shift), where any step may be missing, and then for a
// result of bytes `quantize`.
struct ColumnSteps {
  bool complete = false;  // Whether these are all that the problem asks for.
  bool affine = false, relu = false;
  float ceiling = 0;  // Of the ReLU: 6 or infinity.
  float lowest = 0;   // Of a result of bytes.
  ColumnOperand bias, scale, second_scale, shift, divisor, zero_point;

  static ColumnSteps of(const Problem& problem);
};

// Calls `visit` with a value of the type that `QuadSteps::store` takes for a result.
template <class Visit>
XDNN_DEVICE void with_result_type(DType type, Visit visit) {
  if (type == DType::kF32) return visit(float{});
  if (type == DType::kBF16) return visit(BFloat16{});
  if (type == DType::kF16) return visit(Float16{});
  visit(std::uint8_t{});
}

// Those steps, with the operands of four neighbouring columns.
class QuadSteps {
 public:
  XDNN_DEVICE explicit QuadSteps(const ColumnSteps& steps) : steps_(steps) {}

  // If so, `read_operands` must come first.
  XDNN_DEVICE bool has_operands() const { return steps_.affine || steps_.divisor.data; }

  XDNN_DEVICE void read_operands(Index column) {
    bias_ = steps_.bias.at(column, -0.f), shift_ = steps_.shift.at(column, -0.f);
    scale_ = steps_.scale.at(column, 1), second_scale_ = steps_.second_scale.at(column, 1);
    if (!steps_.divisor.data) return;
    divisor_ = steps_.divisor.at(column, 1), zero_point_ = steps_.zero_point.at(column, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      inverse_[i] = 1 / divisor_[i];
      moderate_ &= divisor_[i] > 0x1p-60f && divisor_[i] < 0x1p60f;
    }
  }

  // All steps but `quantize`, which `store` applies.
  template <int kCount>
  XDNN_DEVICE void apply(Float4 (&quads)[kCount]) const {
    if (steps_.affine) {
#pragma unroll
      for (int j = 0; j < 4 * kCount; ++j) {
        const int i = j % 4;
        float& v = quads[j / 4][i];
        v = rounded_product((v + bias_[i]) * scale_[i], second_scale_[i]);
        v += shift_[i];
      }
    }
    if (steps_.relu) {
#pragma unroll
      for (int j = 0; j < 4 * kCount; ++j) {
        float& v = quads[j / 4][j % 4];
        v = v < 0 ? 0 : v > steps_.ceiling ? steps_.ceiling : v;
      }
    }
  }

  template <class T>
  XDNN_DEVICE void store(T* target, Float4 v) const {
    if constexpr (sizeof(T) == 1) {
      if (moderate_) {
#pragma unroll
        for (int i = 0; i < 4; ++i) v[i] = quotient(v[i], divisor_[i], inverse_[i]);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) v[i] /= divisor_[i];
      }
      std::uint32_t bytes = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float shifted = v[i] + zero_point_[i];
        bytes |= as_byte(shifted != shifted ? zero_point_[i] : shifted) << 8 * i;
      }
      *reinterpret_cast<std::uint32_t*>(target) = bytes;
    } else {
      store4(target, v);
    }
  }

 private:
  // The bits of `x / divisor`, unless that is far beyond any byte. Two corrections make them exact
  // (Markstein, 1990), whereas the compiler's division calls a slow routine for each 0.
  static XDNN_DEVICE float quotient(float x, float divisor, float inverse) {
    const float rough = rounded_product(x, inverse);
    const float near = multiply_add(multiply_add(-rough, divisor, x), inverse, rough);
    const float exact = multiply_add(multiply_add(-near, divisor, x), inverse, near);
    return Math::abs(rough) < 0x1p40f ? exact : rough;
  }

  // Like `narrow`, for a number and either type of bytes. The addition rounds it to an integer.
  XDNN_DEVICE std::uint32_t as_byte(float x) const {
    const float lowest = steps_.lowest, highest = lowest + 255;
    return std::bit_cast<std::uint32_t>((x < lowest    ? lowest
                                         : x > highest ? highest
                                                       : x) +
                                        0x1.8p23f) &
           0xff;
  }

  // No compiler fuses it with the next statement's addition, just as in the interpreter.
  static XDNN_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDACC__
    return __fmul_rn(a, b);
#else
    return a * b;
#endif
  }

  const ColumnSteps& steps_;
  // Without a value here, nvcc keeps registers for these through the whole tile loop, which spills.
  Float4 bias_ = {}, scale_ = {}, second_scale_ = {}, shift_ = {};
  Float4 divisor_ = {}, zero_point_ = {}, inverse_ = {};
  bool moderate_ = true;  // Whether no divisor can make `quotient` overflow or underflow.
};

}  // namespace xdnn::gpu
