// Copying a panel of a factor to local memory.
//
// Tables say where each row or column, and each position along K, lies. So one loader serves
// matrices in any order and all three passes of a convolution. It gives values less their zero
// point. It gives 0 for padding, and beyond the edges of both panels, so a NaN never reaches a sum
// that it is not part of.
#pragma once

#include "gpu/general/kernels.h"

namespace xdnn::gpu {

// A position that fails every test against a limit, alone or added to another.
inline constexpr Index kOutside = -(Index{1} << 60);

// What one index adds to the offset and the position of a factor's element.
struct Reach {
  Index offset, position[kSpatialAxes];
};

// A row of the left factor, or a column of the right one.
struct Line : Reach {
  Index result;
  float zero;
};

// How a factor's panels are read.
struct AccessPattern {
  bool along_depth;  // Whether neighbouring work-items read along K, or else along M or N.
  int run;      // How many aligned neighbours in that direction can be read at once: 1, 4 or 16.
  bool padded;  // If not, only `position[0]` is tested, which then marks the edges of the panel.
  Index limits[kSpatialAxes];
};

template <int kThreads, int kLines, int kDepth>
struct Loader {
  const FactorView& factor;
  const AccessPattern& access;
  const Line* lines;
  const Reach* depth;

  template <class Panel>
  XDNN_DEVICE void copy(Item item, Panel& panel) const {
    if (access.run == 1) return copy_elements(item, panel);
    access.along_depth ? copy_quads<true>(item, panel) : copy_quads<false>(item, panel);
  }

  XDNN_DEVICE bool is_real(int line, int k) const {
    const auto within = [&](int axis) {
      return is_within(lines[line].position[axis] + depth[k].position[axis], access.limits[axis]);
    };
    return within(0) && (!access.padded || (within(1) && within(2)));
  }

  XDNN_DEVICE Index offset(int line, int k) const { return lines[line].offset + depth[k].offset; }

  template <class Panel>
  XDNN_DEVICE void copy_elements(Item item, Panel& panel) const {
#pragma unroll 1
    for (unsigned i = item.thread(); i < kLines * kDepth; i += kThreads) {
      const int line = access.along_depth ? i / kDepth : i % kLines;
      const int k = access.along_depth ? i % kDepth : i / kLines;
      panel.put(line, k,
                is_real(line, k)
                    ? load(factor.data, factor.type, offset(line, k)) - lines[line].zero
                    : 0);
    }
  }

  template <bool kAlongDepth, class Panel>
  XDNN_DEVICE void copy_quads(Item item, Panel& panel) const {
#pragma unroll 1
    for (unsigned first = 4 * item.thread(); first < kLines * kDepth; first += 4 * kThreads) {
      const int line = kAlongDepth ? first / kDepth : first % kLines;
      const int k = kAlongDepth ? first % kDepth : first / kLines;
      Float4 v = {};
      if (is_real(line, k)) {
        v = load4(factor.data, factor.type, offset(line, k));
        if (factor.zero) {
#pragma unroll
          for (int i = 0; i < 4; ++i) v[i] -= lines[kAlongDepth ? line : line + i].zero;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        panel.put(kAlongDepth ? line : line + i, kAlongDepth ? k + i : k, v[i]);
    }
  }
};

}  // namespace xdnn::gpu
