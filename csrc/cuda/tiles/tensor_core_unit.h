// The matrix unit that gpu/general/matrix_microkernel.h describes, on tensor cores.
#pragma once

#include "cuda/shared/mma.h"
#include "gpu/general/matrix_microkernel.h"

namespace xdnn::cuda {

// It keeps a factor's vectors whole, whichever way they run, so they can be copied in the
// background.
template <class T, int kCount, int kTerms>
struct TensorCorePanel {
  using Element = T;
  static constexpr int kLines = kCount, kDepth = kTerms;
  static constexpr unsigned kLineBytes = kDepth * sizeof(T), kTermBytes = kLines * sizeof(T);
  alignas(128) Byte bytes[kLines * kLineBytes];

  static constexpr unsigned run(bool) { return kVectorBytes / sizeof(T); }

  // The vectors of each 128 bytes are permuted, so that the eight of one read fall in different
  // banks. Those lie `apart` bytes from each other.
  static XDNN_DEVICE unsigned permuted(unsigned byte, unsigned apart) {
    return byte ^ byte / (apart < 128 ? 128 : apart) % 8 * kVectorBytes;
  }

  static XDNN_DEVICE unsigned offset(unsigned line, unsigned k, bool along_depth) {
    if (along_depth)
      return permuted(line * kLineBytes + k * sizeof(T),
                      sizeof(T) == 1 ? 2 * kLineBytes : kLineBytes);
    // Of 16 terms of bytes, one read takes 0, 1, 4, 5 and so on, and the next takes the others.
    if (sizeof(T) == 1) k = (k & ~14u) | (k >> 1 & 6) | (k << 2 & 8);
    return permuted(k * kTermBytes + line * sizeof(T), kTermBytes);
  }

  XDNN_DEVICE T& at(int line, int k, bool along_depth) {
    return reinterpret_cast<T&>(bytes[offset(line, k, along_depth)]);
  }

  // Every step of `offset` is linear in the bits, so a constant `apart` costs at most one XOR.
  XDNN_DEVICE void* vector(int line, int k, bool along_depth, unsigned apart) {
    const unsigned more = along_depth ? offset(apart, 0, true) : offset(0, apart, false);
    return bytes + (offset(line, k, along_depth) ^ more % 128) + more / 128 * 128;
  }
};

// An operand has two halves of 8 lines each. For bytes those are the even and the odd lines, since
// the hardware can transpose only pairs of them.
template <class T>
struct TensorCoreUnit {
  using Element = T;
  using Sum = SumOf<T>;
  static constexpr bool kBytes = sizeof(T) == 1;
  static constexpr int kRows = kFragment, kColumns = kFragment, kLanes = 32, kSubGroup = 0;

  template <int kLines, int kDepth>
  using LhsPanel = TensorCorePanel<T, kLines, kDepth>;
  template <int kLines, int kDepth>
  using RhsPanel = LhsPanel<kLines, kDepth>;
  using A = uint4;
  using B = uint4;
  using C = Pack<Sum, 4>[2];

  struct Group {
    unsigned thread;
    XDNN_DEVICE unsigned get_group_linear_id() const { return thread / kLanes; }
    XDNN_DEVICE unsigned lane() const { return thread % kLanes; }
  };
  static XDNN_DEVICE Group group(Item item) { return {unsigned(item.thread())}; }

  template <class Panel>
  static XDNN_DEVICE void load_a(Group group, A& a, Panel& panel, int line, int k,
                                 bool along_depth) {
    a = load<true>(group.lane(), panel, line, k, along_depth);
  }

  template <class Panel>
  static XDNN_DEVICE void load_b(Group group, B& b, Panel& panel, int line, int k,
                                 bool along_depth) {
    b = load<false>(group.lane(), panel, line, k, along_depth);
  }

  static XDNN_DEVICE void clear(Group, C& c) { c[0] = c[1] = {}; }

  static XDNN_DEVICE void multiply_add(Group, C& c, A a, B b) {
    if constexpr (kBytes) {
      multiply_bytes(c[0], a, b.x, b.y);
      multiply_bytes(c[1], a, b.z, b.w);
    } else {
      multiply<T>(c, a, b);
    }
  }

  static XDNN_DEVICE void store(Group group, const C& c, Sum* target, int stride) {
    const int g = group.lane() / 4, t = group.lane() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = 2 * half;
      if constexpr (kBytes) {
        reinterpret_cast<Pack<Sum, 4>&>(target[(2 * g + half) * stride + 4 * t]) = {
            c[0][i], c[1][i], c[0][i + 1], c[1][i + 1]};
      } else {
        auto* pairs = reinterpret_cast<Pack<Sum, 2>*>(target + (g + 8 * half) * stride);
        pairs[t] = {c[0][i], c[0][i + 1]}, pairs[t + 4] = {c[1][i], c[1][i + 1]};
      }
    }
  }

 private:
  // The four words of A go through the halves of the lines first, and those of B through K's.
  template <bool kIsA, class Panel>
  static XDNN_DEVICE uint4 load(unsigned lane, Panel& panel, int line, int k, bool along_depth) {
    const unsigned row = lane % 8, block = lane / 8, start = shared_address(panel.bytes);
    const unsigned line_half = kIsA ? block % 2 : block / 2;
    const unsigned depth_half = kIsA ? block / 2 : block % 2;
    if (along_depth) {
      const unsigned own = Panel::offset(kBytes ? 2 * row + line_half : row + 8 * line_half,
                                         depth_half * Panel::run(true), true);
      return load_blocks(start + (own ^ k * unsigned(sizeof(T))) + line * Panel::kLineBytes);
    }
    const unsigned own = kBytes ? Panel::permuted(lane * Panel::kTermBytes, Panel::kTermBytes)
                                : Panel::offset(8 * line_half, row + 8 * depth_half, false);
    const uint4 v =
        load_transposed_blocks(start + (own ^ line * unsigned(sizeof(T))) + k * Panel::kTermBytes);
    if constexpr (!kBytes) return v;
    // Each word has two terms of two lines.
    const unsigned even[] = {__byte_perm(v.x, v.y, 0x6420), __byte_perm(v.z, v.w, 0x6420)};
    const unsigned odd[] = {__byte_perm(v.x, v.y, 0x7531), __byte_perm(v.z, v.w, 0x7531)};
    return kIsA ? uint4{even[0], odd[0], even[1], odd[1]} : uint4{even[0], even[1], odd[0], odd[1]};
  }

  static XDNN_DEVICE void multiply_bytes(Pack<std::int32_t, 4>& sums, uint4 a, unsigned b0,
                                         unsigned b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
};

}  // namespace xdnn::cuda
