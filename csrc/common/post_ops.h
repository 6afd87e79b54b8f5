// The formula of every step of the epilogue, for scalars and vectors alike.
// jax_xpu_dnn/core/epilogue.py has the same steps under the same names.
#pragma once

#include "common/types.h"

namespace xdnn {

// X(enumerator, name, operands)
#define XDNN_OPS(X)                  \
  X(kRelu, "relu", 0)                \
  X(kRelu6, "relu6", 0)              \
  X(kSilu, "silu", 0)                \
  X(kGelu, "gelu", 0)                \
  X(kGeluErf, "gelu_erf", 0)         \
  X(kSigmoid, "sigmoid", 0)          \
  X(kTanh, "tanh", 0)                \
  X(kSoftplus, "softplus", 0)        \
  X(kMish, "mish", 0)                \
  X(kHardSigmoid, "hard_sigmoid", 0) \
  X(kHardSwish, "hard_swish", 0)     \
  X(kExp, "exp", 0)                  \
  X(kLog, "log", 0)                  \
  X(kSqrt, "sqrt", 0)                \
  X(kSquare, "square", 0)            \
  X(kAbs, "abs", 0)                  \
  X(kRound, "round", 0)              \
  X(kLeakyRelu, "leaky_relu", 1)     \
  X(kElu, "elu", 1)                  \
  X(kSwish, "swish", 1)              \
  X(kLinear, "linear", 2)            \
  X(kClip, "clip", 2)                \
  X(kPow, "pow", 2)                  \
  X(kAdd, "add", 1)                  \
  X(kSub, "sub", 1)                  \
  X(kMul, "mul", 1)                  \
  X(kDiv, "div", 1)                  \
  X(kMin, "min", 1)                  \
  X(kMax, "max", 1)                  \
  X(kEq, "eq", 1)                    \
  X(kNe, "ne", 1)                    \
  X(kLt, "lt", 1)                    \
  X(kLe, "le", 1)                    \
  X(kGt, "gt", 1)                    \
  X(kGe, "ge", 1)                    \
  X(kSum, "sum", 2)                  \
  X(kQuantize, "quantize", 2)

enum class Op {
#define XDNN_ENUMERATOR(op, name, operands) op,
  XDNN_OPS(XDNN_ENUMERATOR)
#undef XDNN_ENUMERATOR
  // Depends on the element's index too, so each backend applies it, with common/philox.h.
  kDropout,
};

// Dropout's operands: the rate, two key words, and the low and high word of the index offset.
inline constexpr int kDropoutOperands = 5;

// `v` after one step with operands `a` and `b`. `Math` supplies the value type, its scalar type and
// the elementary functions. Each comparison is written so that NaN passes as it does in JAX.
template <class Math, class V = typename Math::Value>
XDNN_INLINE V apply_op(Op op, V v, V a, V b) {
  using Real = typename Math::Real;
  const V zero = V{}, one = zero + 1, six = zero + 6;
  const auto sigmoid = [](V x) { return 1 / (1 + Math::exp(-x)); };
  const auto at_least = [](V x, V low) { return ((x < low) | (low != low)) ? low : x; };
  const auto at_most = [](V x, V high) { return ((x > high) | (high != high)) ? high : x; };
  const auto relu6 = [&](V x) { return x < zero ? zero : x > six ? six : x; };
  const auto softplus = [&](V x) {
    return (x < zero ? zero : x) + Math::log1p(Math::exp(-Math::abs(x)));
  };
  switch (op) {
    case Op::kRelu:
      return v < zero ? zero : v;
    case Op::kRelu6:
      return relu6(v);
    case Op::kSilu:
      return v * sigmoid(v);
    case Op::kGelu:  // (1 + tanh(u)) / 2 is sigmoid(2 u); the factor is 2 sqrt(2 / pi).
      return v * sigmoid(Real(1.5957691216057308) * v * (1 + Real(0.044715) * v * v));
    case Op::kGeluErf:
      return Real(0.5) * v * Math::erfc(v * Real(-0.7071067811865476));
    case Op::kSigmoid:
      return sigmoid(v);
    case Op::kTanh:
      return Math::tanh(v);
    case Op::kSoftplus:
      return softplus(v);
    case Op::kMish:
      return v * Math::tanh(softplus(v));
    case Op::kHardSigmoid:
      return relu6(v + 3) / six;
    case Op::kHardSwish:
      return v * (relu6(v + 3) / six);
    case Op::kExp:
      return Math::exp(v);
    case Op::kLog:
      return Math::log(v);
    case Op::kSqrt:
      return Math::sqrt(v);
    case Op::kSquare:
      return v * v;
    case Op::kAbs:
      return Math::abs(v);
    case Op::kRound:
      return Math::round(v);
    case Op::kLeakyRelu:
      return v >= zero ? v : a * v;
    case Op::kElu:
      return v > zero ? v : a * Math::expm1(v);
    case Op::kSwish:
      return v * sigmoid(a * v);
    case Op::kLinear:
      return a * v + b;
    case Op::kClip:
      return at_most(at_least(v, a), b);
    case Op::kPow:
      return a * Math::pow(v, b);
    case Op::kAdd:
      return v + a;
    case Op::kSub:
      return v - a;
    case Op::kMul:
      return v * a;
    case Op::kDiv:
      return v / a;
    case Op::kMin:
      return at_most(v, a);
    case Op::kMax:
      return at_least(v, a);
    case Op::kEq:
      return v == a ? one : zero;
    case Op::kNe:
      return v != a ? one : zero;
    case Op::kLt:
      return v < a ? one : zero;
    case Op::kLe:
      return v <= a ? one : zero;
    case Op::kGt:
      return v > a ? one : zero;
    case Op::kGe:
      return v >= a ? one : zero;
    case Op::kSum:
      return v + b * a;
    case Op::kQuantize: {
      const V shifted = v / a + b;
      return shifted != shifted ? b : shifted;
    }
    case Op::kDropout:
      break;
  }
  return v;
}

}  // namespace xdnn
