// One call of a handler, as plain data, and the seeded choices that make one up.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace checks {

using Index = std::int64_t;
using List = std::vector<Index>;
using Type = XLA_FFI_DataType;

inline constexpr Type kF32 = XLA_FFI_DataType_F32, kF64 = XLA_FFI_DataType_F64,
                      kBF16 = XLA_FFI_DataType_BF16, kF16 = XLA_FFI_DataType_F16,
                      kI8 = XLA_FFI_DataType_S8, kU8 = XLA_FFI_DataType_U8,
                      kI32 = XLA_FFI_DataType_S32, kU32 = XLA_FFI_DataType_U32,
                      kI4 = XLA_FFI_DataType_S4, kU4 = XLA_FFI_DataType_U4,
                      kBool = XLA_FFI_DataType_PRED;

inline bool is_byte(Type type) { return type == kI8 || type == kU8; }
inline bool is_nibble(Type type) { return type == kI4 || type == kU4; }
inline bool is_float(Type type) {
  return type == kF32 || type == kF64 || type == kBF16 || type == kF16;
}
inline int fraction_bits(Type type) {
  return type == kF64 ? 52 : type == kF32 ? 23 : type == kF16 ? 10 : 7;
}

// SplitMix64. The C++ library's distributions differ from one implementation to the next.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits() {
    std::uint64_t x = state_ += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }
  Index between(Index first, Index last) { return first + Index(bits() % (last - first + 1)); }
  bool one_in(Index n) { return bits() % n == 0; }

  template <class T>
  T of(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }
  auto& element(auto& container) { return container[bits() % std::size(container)]; }

 private:
  std::uint64_t state_;
};

struct Tensor {
  Type type;
  List shape;
  std::vector<unsigned char> bytes = {};

  Index rank() const { return Index(shape.size()); }
  Index elements(Index first_axis = 0) const;
  Index element_bytes() const;  // Two values of 4 bits share their byte.
  Index byte_count() const;
  std::vector<double> values() const;
  // The values, repeated along the axes of size 1 to fill `full`, which has the same rank.
  std::vector<double> broadcast(const List& full) const;

  // Floats get a magnitude from 1/4 to 2, or below 1 if they are `fractions`, which are positive.
  // Integers of 8 bits and unsigned ones get any value, and int32 a small one.
  void fill(Random& random, bool fractions = false);
  void set_int32(Index index, Index value);
  void set_nan(Index index);
};

// No handler takes the last type.
using Attribute = std::variant<bool, Index, List, std::string, float, std::vector<std::int32_t>>;

// Without their prefix.
inline constexpr const char* kTargets[] = {"attention",
                                           "attention_backward",
                                           "convolution",
                                           "convolution_backward_data",
                                           "convolution_backward_weights",
                                           "matmul",
                                           "dequantizing_matmul",
                                           "quantizing_matmul",
                                           "column_sums",
                                           "concatenate",
                                           "elementwise",
                                           "max_pool",
                                           "layer_norm",
                                           "layer_norm_backward",
                                           "rms_norm",
                                           "rms_norm_backward",
                                           "batch_norm",
                                           "batch_norm_backward",
                                           "group_norm",
                                           "group_norm_backward",
                                           "softmax",
                                           "softmax_backward"};

struct Request {
  std::string target;
  std::vector<Tensor> operands = {}, results = {};
  std::map<std::string, Attribute> attributes = {};
  Index overwritten = -1;  // The operand whose buffer the first result takes, if any.

  template <class T>
  const T& get(const std::string& name) const {
    return std::get<T>(attributes.at(name));
  }
  List& list(const std::string& name) { return std::get<List>(attributes.at(name)); }

  bool is_attention() const { return target.starts_with("attention"); }
  bool is_convolution() const { return target.starts_with("convolution"); }
  bool is_contraction() const { return is_convolution() || target == "matmul"; }
  bool is_norm() const { return target.starts_with("layer") || target.starts_with("rms"); }
  bool is_channel_norm() const {
    return target.starts_with("batch") || target.starts_with("group");
  }
  bool is_softmax() const { return target.starts_with("softmax"); }
  bool is_weight_product() const { return target.ends_with("quantizing_matmul"); }
  // How many operands come before those of the steps.
  Index main_operands() const {
    if (target == "concatenate") return Index(operands.size());
    if (target == "column_sums") return 1 + get<bool>("product");
    if (is_weight_product()) return 3 + (target.starts_with("quant") || get<bool>("zero_points"));
    if (is_channel_norm()) return (target.ends_with("backward") ? 9 : 3) + get<bool>("residual");
    if (is_norm()) return 3 + (!target.ends_with("backward") && get<bool>("residual"));
    return !is_contraction() ? 1 : get<bool>("zero_points") ? 4 : 2;
  }

  std::string describe() const;
};

}  // namespace checks
