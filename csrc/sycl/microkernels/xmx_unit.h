// The matrix unit that gpu/general/matrix_microkernel.h describes, through `joint_matrix`.
#pragma once

#include "sycl/microkernels/xmx.h"

namespace xdnn::gpu {

namespace matrix = sycl::ext::oneapi::experimental::matrix;

template <class Element, int kLanes>
struct XmxUnit : XmxLayout<Element, kLanes> {
  using Sum = SumOf<Element>;
  using Value = std::conditional_t<
      std::is_same_v<Element, BFloat16>, sycl::ext::oneapi::bfloat16,
      std::conditional_t<std::is_same_v<Element, Float16>, sycl::half, std::int8_t>>;
  using Group = sycl::sub_group;
  static constexpr int kSubGroup = kLanes, kDepth = 32 / sizeof(Value);

  using A =
      matrix::joint_matrix<Group, Value, matrix::use::a, 8, kDepth, matrix::layout::row_major>;
  using B = matrix::joint_matrix<Group, Value, matrix::use::b, kDepth, kLanes,
                                 matrix::layout::ext_intel_packed>;
  using C = matrix::joint_matrix<Group, Sum, matrix::use::accumulator, 8, kLanes>;

  static XDNN_DEVICE Group group(Item item) { return item.sub_group(); }

  template <class T>
  static XDNN_DEVICE auto local(T* address) {
    return sycl::address_space_cast<sycl::access::address_space::local_space,
                                    sycl::access::decorated::no>(address);
  }

  template <class Panel>
  static XDNN_DEVICE void load_a(Group group, A& a, Panel& panel, int line, int k, bool) {
    matrix::joint_matrix_load(group, a, local(reinterpret_cast<Value*>(&panel.at(line, k))),
                              Panel::kStride);
  }

  template <class Panel>
  static XDNN_DEVICE void load_b(Group group, B& b, Panel& panel, int line, int k, bool) {
    matrix::joint_matrix_load(group, b, local(reinterpret_cast<Value*>(&panel.at(line, k))),
                              Panel::kStride);
  }

  static XDNN_DEVICE void clear(Group group, C& c) { matrix::joint_matrix_fill(group, c, Sum{}); }

  static XDNN_DEVICE void multiply_add(Group group, C& c, const A& a, const B& b) {
    matrix::joint_matrix_mad(group, c, a, b, c);
  }

  static XDNN_DEVICE void store(Group group, const C& c, Sum* target, int stride) {
    matrix::joint_matrix_store(group, c, local(target), stride, matrix::layout::row_major);
  }
};

}  // namespace xdnn::gpu
