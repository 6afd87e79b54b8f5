// Scalar code for Intel's matrix unit, so that the XMX microkernel is tested on any SYCL device.
#include <atomic>

#include "sycl/microkernels/microkernels.h"
#include "sycl/microkernels/xmx.h"

namespace xdnn::gpu {
namespace {

// As in the hardware, each lane holds one column of the sums.
template <class Element, int kLanes>
struct ScalarUnit : XmxLayout<Element, kLanes> {
  using Sum = SumOf<Element>;
  // Any neighbouring work-items serve, so the device needs no sub-groups of this width.
  static constexpr int kSubGroup = 0;
  struct Group {
    int thread;
    int get_group_linear_id() const { return thread / kLanes; }
    int get_local_linear_id() const { return thread % kLanes; }
  };
  static Group group(Item item) { return {item.thread()}; }

  static constexpr int kRows = 8, kDepth = 32 / sizeof(Element), kPacked = 4 / sizeof(Element);

  struct A {
    const Element* source;
    int stride;
  };
  using B = A;
  using C = Sum[kRows];

  template <class Panel>
  static void load_a(Group, A& a, Panel& panel, int line, int k, bool) {
    a = {&panel.at(line, k), Panel::kStride};
  }

  template <class Panel>
  static void load_b(Group group, B& b, Panel& panel, int line, int k, bool) {
    b = {&panel.at(line, k) + group.get_local_linear_id() * kPacked, Panel::kStride};
  }

  static void clear(Group, C& c) {
    for (Sum& sum : c) sum = 0;
  }

  static void multiply_add(Group, C& c, const A& a, const B& b) {
#pragma unroll 1
    for (int k = 0; k < kDepth; ++k) {
      const Sum factor = Sum(widen(b.source[k / kPacked * b.stride + k % kPacked]));
      for (int row = 0; row < kRows; ++row)
        c[row] += Sum(widen(a.source[row * a.stride + k])) * factor;
    }
  }

  static void store(Group group, const C& c, Sum* target, int stride) {
    for (int row = 0; row < kRows; ++row)
      target[row * stride + group.get_local_linear_id()] = c[row];
  }
};

// So fast that no other kernel is chosen.
constexpr int kSpeed = 1 << 30;

std::atomic<int> chosen_lanes = 0;

}  // namespace

void use_xmx_stand_in(int lanes) { chosen_lanes = lanes; }

TileKernels xmx_stand_in_tiles() {
  const int lanes = chosen_lanes;
  return lanes == 16  ? xmx_tiles<ScalarUnit, 16, kSpeed>()
         : lanes == 8 ? xmx_tiles<ScalarUnit, 8, kSpeed>()
                      : TileKernels{};
}

}  // namespace xdnn::gpu
