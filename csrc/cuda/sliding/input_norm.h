// A batch norm and its activation, which a sliding kernel applies to x as it arrives. That gives
// the very bits that the norm's own kernel would have stored.
#pragma once

#include <optional>

#include "common/problems/channel_norm.h"
#include "cuda/norm/activations.h"
#include "cuda/shared/quads.h"
#include "gpu/norm/channel_formulas.h"

namespace xdnn::cuda {

// For a kernel that takes x as it is stored.
struct NoNorm {
  struct Own {
    XDNN_DEVICE void apply(auto&) const {}
    XDNN_DEVICE float operator()(float x, int) const { return x; }
  };

  XDNN_DEVICE Own of_channels(int) const { return {}; }
};

// For a kernel whose threads have two channels of 16 bits.
template <class T>
class InputNorm {
  using Kind = NormActivation::Kind;
  using Pair = Pack<float, 2>;

 public:
  // Nothing for an activation that would cost more than the fusion saves.
  static std::optional<InputNorm> of(const ChannelNorm& norm) {
    using enum NormActivation::Kind;
    const NormActivation& given = norm.activation;
    if (given.kind == kNone) return InputNorm(norm, {kClip, -INFINITY, INFINITY});
    if (given.kind == kRelu) return InputNorm(norm, {kClip, 0, INFINITY});
    if (given.kind == kRelu6) return InputNorm(norm, {kClip, 0, 6});
    if (given.kind == kSilu || (given.kind == kClip && given.alpha <= given.beta))
      return InputNorm(norm, given);
    return {};
  }

  // What one thread needs.
  struct Own {
    const NormActivation& activation;
    Affine first, second;

    // To the words that a `LineReader` has fetched.
    XDNN_DEVICE void apply(auto& reader) const {
      with_activation([&](auto finish) {
        reader.change([&](unsigned word) {
          const float2 x = widen_pair<T>(word);
          return finish(Pair{first(x.x), second(x.y)});
        });
      });
    }

    // To one value of channel 0 or 1.
    XDNN_DEVICE float operator()(float x, int channel) const {
      const float v = channel ? second(x) : first(x);
      return with_activation([&](auto finish) { return widen_pair<T>(finish(Pair{v, v})).x; });
    }

    // Calls `body` with a function that activates a pair, and rounds it to a word.
    XDNN_DEVICE auto with_activation(auto body) const {
      if (activation.kind == Kind::kSilu) {
        return body([](Pair v) {
          v = norm::Activation<Kind::kSilu>{}(v);
          return narrow_pair<T>(v[0], v[1]);
        });
      }
      // Rounding keeps the order of values, so bounds may follow it, and take both at once.
      const unsigned low = narrow_pair<T>(activation.alpha, activation.alpha),
                     high = narrow_pair<T>(activation.beta, activation.beta);
      return body([=](Pair v) { return clipped(narrow_pair<T>(v[0], v[1]), low, high); });
    }
  };

  XDNN_DEVICE Own of_channels(int first) const {
    return {activation_, affine(first), affine(first + 1)};
  }

 private:
  InputNorm(const ChannelNorm& norm, NormActivation activation)
      : statistics_{floats(norm.mean), floats(norm.mean_rest), floats(norm.variance)},
        scale_(floats(norm.scale)),
        bias_(floats(norm.bias)),
        epsilon_(norm.epsilon),
        epsilon_outside_(norm.epsilon_outside),
        activation_(activation) {}

  XDNN_DEVICE Affine affine(int channel) const {
    const GroupStatistics found = statistics_.load(channel);
    return Affine::of(found, Spread::of(found.variance, epsilon_, epsilon_outside_),
                      scale_[channel], bias_[channel]);
  }

  static XDNN_DEVICE unsigned clipped(unsigned word, unsigned low, unsigned high) {
#define XDNN_CLIP(type)                                           \
  asm("max.NaN." type " %0, %0, %1; min.NaN." type " %0, %0, %2;" \
      : "+r"(word)                                                \
      : "r"(low), "r"(high))
    if constexpr (std::is_same_v<T, BFloat16>)
      XDNN_CLIP("bf16x2");
    else
      XDNN_CLIP("f16x2");
#undef XDNN_CLIP
    return word;
  }

  StatisticsArrays statistics_;
  const float *scale_, *bias_;
  float epsilon_, epsilon_outside_;
  NormActivation activation_;
};

}  // namespace xdnn::cuda
