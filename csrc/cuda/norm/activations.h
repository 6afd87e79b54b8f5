// The activation of a batch norm or group norm, chosen outside the loops. Their instructions take
// about as long as their memory traffic, so a branch within them would show.
#pragma once

#include <type_traits>

#include "gpu/norm/activation.h"

namespace xdnn::cuda::norm {

using gpu::Pack;

// Within 2 ulp each, and far shorter than the library's exp and division.
struct QuickGates : PlainGates<gpu::Math>, gpu::Math {
  static XDNN_DEVICE float sigmoid(float x) {
    float power, gate;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.442695041f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(gate) : "f"(1 + power));
    return gate;
  }
};

// One of `kKind`, or with `kCount` of a kind that is known only at run time.
template <NormActivation::Kind kKind>
struct Activation {
  NormActivation given;

  static constexpr bool exists() { return kKind != NormActivation::kNone; }

  XDNN_DEVICE NormActivation known() const {
    return kKind == NormActivation::kCount ? given : NormActivation{kKind};
  }

  template <int kCount>
  XDNN_DEVICE Pack<float, kCount> operator()(Pack<float, kCount> v) const {
    if constexpr (kKind == NormActivation::kRelu || kKind == NormActivation::kRelu6) {
      // One instruction for each bound, where a comparison that lets NaN pass takes two.
#pragma unroll
      for (float& value : v.at) {
        asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
        if (kKind == NormActivation::kRelu6)
          asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(6.f));
      }
      return v;
    } else {
      return gpu::activate<QuickGates>(known(), v);
    }
  }

  template <int kCount>
  XDNN_DEVICE Pack<float, kCount> gradient(Pack<float, kCount> dy, Pack<float, kCount> v) const {
    if constexpr (kKind == NormActivation::kRelu6) {
      // Nested conditions would become a branch for each value.
#pragma unroll
      for (int i = 0; i < kCount; ++i) dy[i] = (v[i] > 0) & (v[i] < 6) ? dy[i] : 0;
      return dy;
    } else {
      return gpu::activation_gradient<QuickGates>(known(), dy, v);
    }
  }
};

// Calls `body(activation, adds)`. For the usual pairs, both are constants of its code.
template <class Body>
XDNN_DEVICE void specialise(const NormActivation& activation, bool adds, Body body) {
  using enum NormActivation::Kind;
  const auto with_both = [&](auto known) {
    adds ? body(known, std::true_type{}) : body(known, std::false_type{});
  };
  if (activation.kind == kNone) return with_both(Activation<kNone>{});
  if (activation.kind == kRelu) return with_both(Activation<kRelu>{});
  if (activation.kind == kSilu) return with_both(Activation<kSilu>{});
  if (activation.kind == kRelu6 && !adds) return body(Activation<kRelu6>{}, std::false_type{});
  body(Activation<kCount>{activation}, adds);
}

}  // namespace xdnn::cuda::norm
