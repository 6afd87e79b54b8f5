// Copying a panel of a factor to local memory.
//
// Tables say where each line, which is a row or a column, and each term along K lies. So one loader
// serves matrices in any order and all three passes of a convolution. It gives values less their
// zero point. It gives 0 for padding, and in both panels for the terms beyond the last, so a NaN
// never reaches a sum that it is not part of. A byte less its zero point needs more than 8 bits, so
// a panel of bytes gets the factor's own as signed ones, and for padding the one that is nearest to
// the zero point.
//
// A panel has:
//   Element, kLines, kDepth       its type and size
//   at(line, k, along_depth)      an element; the layout may depend on how the factor is read
//   run(along_depth)              how many neighbours in that direction are neighbours in the panel
//   vector(line, k, along_depth, apart)
//                                 for background copies: the address of the vector `apart` lines
//                                 or terms on, where `apart` shares no bit with that index
//   copies(loader, terms)         optional: true if it has filled itself a faster way
#pragma once

#include <bit>

#include "gpu/device/background_copy.h"
#include "gpu/general/kernels.h"
#include "gpu/general/reach.h"

namespace xdnn::gpu {

// The rows of a tile's left factor, or the columns of its right one.
template <class Word, int kLines>
struct Lines {
  Reach<Word> reach[kLines];
  Index result[kLines];
  float zero[kLines];
};

// How a factor's panels are read.
struct AccessPattern {
  bool along_depth;  // Whether neighbouring work-items read along K, or else along M or N.
  int run;       // How many aligned neighbours in that direction can be read at once: 1, 4 or 16.
  bool vectors;  // Whether 16 aligned bytes can.
};

// Only the left factor has padding, and so positions to test against `bounds`.
template <class Panel, class Word, int kThreads, bool kIsLeft>
class Loader {
  using Element = typename Panel::Element;
  using Vector = Pack<std::uint32_t, 4>;
  static constexpr bool kBytes = sizeof(Element) == 1;
  static constexpr bool kBFloat16 = std::is_same_v<Element, BFloat16>;
  static constexpr unsigned kLines = Panel::kLines, kDepth = Panel::kDepth;
  static constexpr unsigned kWidth = sizeof(Vector) / sizeof(Element);
  static constexpr unsigned kVectors = kLines * kDepth / kWidth;
  // A group of one work-item has too many to hold, and no factor has 32-bit integers.
  static constexpr bool kMovesVectors = kThreads > 1 && !std::is_same_v<Element, std::int32_t>;
  static constexpr int kHeld = kMovesVectors ? ceil_div(kVectors, kThreads) : 1;

 public:
  static constexpr bool kInBackground =
      kHasBackgroundCopies && Panel::run(true) >= kWidth && Panel::run(false) >= kWidth;

  const FactorView& factor;
  const AccessPattern& access;
  const Lines<Word, kLines>& lines;
  const bool has_offsets;  // For a panel of bytes: whether any line's `offset` is not 0.

  XDNN_DEVICE Loader(Item item, const FactorView& factor, const AccessPattern& access,
                     const Bounds& bounds, const Lines<Word, kLines>& lines)
      : factor(factor),
        access(access),
        lines(lines),
        has_offsets(kBytes && (factor.type == DType::kU8 ||
                               any_line(item, [&](int line) { return offset(line) != 0; }))),
        bounds_(bounds),
        thread_(unsigned(item.thread()) % kThreads),
        vectors_(kMovesVectors && access.vectors && is_stored_as_element(factor.type)),
        in_halves_(kBFloat16 && has_far_zero_point(item)) {}

  // Whether the factor's bytes are copied as they are.
  XDNN_DEVICE bool is_plain() const { return vectors_ && !has_offsets; }

  struct Source {
    Word offset;
    bool real;
  };

  XDNN_DEVICE Source source(Reach<Word> line, Reach<Word> term) const {
    return {line.offset + term.offset,
            kIsLeft ? bounds_.contain(line.position + term.position) : term.position != 0};
  }

  // Comes before `fetch<true>`. Background copies leave registers for this work-item's lines.
  XDNN_DEVICE void start_plain(bool along_depth) {
    if constexpr (kInBackground) {
      const auto keep = [&](int i, int line, int) { own_lines_[i] = lines.reach[line]; };
      along_depth ? for_vectors<true>(keep) : for_vectors<false>(keep);
    }
  }

  // Starts to fill a panel, with the `terms` of one step along K. `kPlain` promises `is_plain()`.
  template <bool kPlain>
  XDNN_DEVICE void fetch(Panel& panel, const Reach<Word>* terms, bool along_depth) {
    along_depth ? fetch<kPlain, true>(panel, terms) : fetch<kPlain, false>(panel, terms);
  }

  // Stores what `fetch` has left in registers. The work between the two hides the loads' latency.
  template <bool kPlain>
  XDNN_DEVICE void deliver(Panel& panel, bool along_depth) const {
    if constexpr (kMovesVectors) {
      if ((kPlain || vectors_) && !in_background<kPlain>())
        along_depth ? deliver<true>(panel) : deliver<false>(panel);
    }
  }

  // The zero point of a line of signed bytes, and the nearest such byte.
  XDNN_DEVICE int offset(int line) const { return int(lines.zero[line]) + to_signed(); }
  XDNN_DEVICE int nearest(int line) const {
    const int wanted = offset(line);
    return wanted < -128 ? -128 : wanted > 127 ? 127 : wanted;
  }

  // A zero point may lie outside its type's range. Two kinds of panel then need a second pass along
  // K. If so, this returns true once, and from then on the panels hold what the first pass lacked:
  // - The left factor's bytes, less `nearest`, lack the zero point's distance from it in each
  //   element but the padding. They now hold that distance, plus `nearest`.
  // - A byte less such a zero point has 9 bits, and bf16 keeps 8. So each pass takes about half of
  //   the value. Unlike a remainder, a half is not 0, which would make NaN of an infinite partner.
  XDNN_DEVICE bool start_second_pass(Item item) {
    if (second_pass_) return false;
    if constexpr (kBytes && kIsLeft) {
      if (!has_offsets) return false;
      vectors_ = false;
      return second_pass_ = has_far_zero_point(item);
    } else {
      return second_pass_ = in_halves_;
    }
  }

 private:
  static XDNN_DEVICE bool is_stored_as_element(DType type) {
    if (kBytes) return true;
    return type == (std::is_same_v<Element, float> ? DType::kF32
                    : kBFloat16                    ? DType::kBF16
                                                   : DType::kF16);
  }

  template <class Test>
  XDNN_DEVICE bool any_line(Item item, Test test) const {
    if (!factor.zero) return false;
    bool found = false;
    for (unsigned line = item.thread(); line < kLines; line += kThreads) found |= test(line);
    return item.any(found);
  }

  XDNN_DEVICE bool has_far_zero_point(Item item) const {
    return any_line(item, [&](int line) { return offset(line) != nearest(line); });
  }

  XDNN_DEVICE int to_signed() const { return factor.type == DType::kU8 ? -128 : 0; }

  template <bool kPlain>
  XDNN_DEVICE bool in_background() const {
    return kInBackground && (kPlain || !has_offsets);
  }

  template <bool kPlain, bool kAlongDepth>
  XDNN_DEVICE void fetch(Panel& panel, const Reach<Word>* terms) {
    if constexpr (kMovesVectors) {
      if (kPlain || vectors_) return fetch_vectors<kPlain, kAlongDepth>(panel, terms);
    }
    if constexpr (requires { panel.copies(*this, terms); }) {
      if (panel.copies(*this, terms)) return;
    }
    access.run == 1 ? convert<kAlongDepth, 1>(panel, terms) : convert<kAlongDepth, 4>(panel, terms);
  }

  static constexpr unsigned across(bool along_depth) {
    return (along_depth ? kDepth : kLines) / kWidth;
  }

  // Calls `visit(i, line, k)` for the first element of each of this work-item's vectors.
  template <bool kAlongDepth, class Visit>
  XDNN_DEVICE void for_vectors(Visit visit) const {
    constexpr unsigned kAcross = across(kAlongDepth);
    static_assert(std::has_single_bit(kThreads / kAcross) &&
                  (kVectors < kThreads || kVectors % kThreads == 0));
    if (kVectors < kThreads && thread_ >= kVectors) return;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const unsigned fast = thread_ % kAcross * kWidth;
      const unsigned slow = thread_ / kAcross | i * (kThreads / kAcross);
      visit(i, kAlongDepth ? slow : fast, kAlongDepth ? fast : slow);
    }
  }

  template <bool kPlain, bool kAlongDepth>
  XDNN_DEVICE void fetch_vectors(Panel& panel, const Reach<Word>* terms) {
    const auto* values = reinterpret_cast<const Element*>(global(factor.data));
    Source sources[kHeld];
    for_vectors<kAlongDepth>([&](int i, int line, int k) {
      sources[i] = source(kPlain && kInBackground ? own_lines_[i] : lines.reach[line], terms[k]);
    });
    if constexpr (kInBackground) {
      if (in_background<kPlain>()) {
        int first_line = 0, first_k = 0;
        return for_vectors<kAlongDepth>([&](int i, int line, int k) {
          if (i == 0) first_line = line, first_k = k;
          start_copy(
              panel.vector(first_line, first_k, kAlongDepth, i * (kThreads / across(kAlongDepth))),
              values + sources[i].offset, sources[i].real);
        });
      }
    }
    for_vectors<kAlongDepth>([&](int i, int line, int) {
      held_[i] = kPlain ? Vector{} : padding<kAlongDepth>(line);
      if (sources[i].real) held_[i] = *reinterpret_cast<const Vector*>(values + sources[i].offset);
    });
  }

  // A vector that stands for zeros, as the factor would store it.
  template <bool kAlongDepth>
  XDNN_DEVICE Vector padding(int line) const {
    Vector v = {};
    if constexpr (kBytes) {
      if (!has_offsets) return v;
      const auto byte = [&](int i) {
        return std::uint32_t(nearest(line + i) - to_signed()) & 0xff;
      };
      if constexpr (kAlongDepth) {
        v[0] = v[1] = v[2] = v[3] = byte(0) * 0x01010101;
      } else {
#pragma unroll 1
        for (int i = 0; i < 16; i += 4)
          shift(v.at, byte(i) | byte(i + 1) << 8 | byte(i + 2) << 16 | byte(i + 3) << 24);
      }
    }
    return v;
  }

  template <bool kAlongDepth>
  XDNN_DEVICE void deliver(Panel& panel) const {
    constexpr unsigned kRun = smaller(Panel::run(kAlongDepth), kWidth);
    constexpr unsigned kRunBytes = kRun * sizeof(Element);
    using Piece =
        std::conditional_t<kRunBytes == 1, std::uint8_t,
                           std::conditional_t<kRunBytes == 2, std::uint16_t, std::uint32_t>>;
    const std::uint32_t flip = kBytes && factor.type == DType::kU8 ? 0x80808080 : 0;
    for_vectors<kAlongDepth>([&](int i, int line, int k) {
      const Vector v = {held_[i][0] ^ flip, held_[i][1] ^ flip, held_[i][2] ^ flip,
                        held_[i][3] ^ flip};
      if constexpr (kRun == kWidth) {
        reinterpret_cast<Vector&>(panel.at(line, k, kAlongDepth)) = v;
      } else {
        static_assert(kRunBytes == sizeof(Piece));
#pragma unroll
        for (unsigned j = 0; j < kWidth; j += kRun) {
          const unsigned byte = j * sizeof(Element);
          reinterpret_cast<Piece&>(kAlongDepth ? panel.at(line, k + j, true)
                                               : panel.at(line + j, k, false)) =
              Piece(v[byte / 4] >> byte % 4 * 8);
        }
      }
    });
  }

  // For any type and alignment. It reads `kCount` neighbours at a time, and waits for each read.
  template <bool kAlongDepth, int kCount>
  XDNN_DEVICE void convert(Panel& panel, const Reach<Word>* terms) const {
#pragma unroll 1
    for (unsigned first = kCount * thread_; first < kLines * kDepth; first += kCount * kThreads) {
      const int line = kAlongDepth ? first / kDepth : first % kLines;
      const int k = kAlongDepth ? first % kDepth : first / kLines;
      const auto [index, real] = source(lines.reach[line], terms[k]);
      Float4 v = {};
      if (real && kCount == 1) v[0] = load(factor.data, factor.type, index);
      if (real && kCount == 4) v = load4(factor.data, factor.type, index);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int own_line = kAlongDepth ? line : line + i;
        panel.at(own_line, kAlongDepth ? k + i : k, kAlongDepth) = element(v[i], own_line, real);
      }
    }
  }

  XDNN_DEVICE Element element(float value, int line, bool real) const {
    if constexpr (kBytes) {
      if (!has_offsets) return Element(value);
      if (!real) return Element(nearest(line));
      return Element(second_pass_ ? 2 * nearest(line) - offset(line) : int(value) + to_signed());
    } else {
      if (real && factor.zero) value -= lines.zero[line];
      if constexpr (kBFloat16) {
        if (in_halves_) {
          const float half = widen(narrow<Element>(value / 2));
          value = second_pass_ ? value - half : half;
        }
      }
      if constexpr (std::is_integral_v<Element>)
        return Element(value);
      else
        return narrow<Element>(value);
    }
  }

  const Bounds& bounds_;
  const unsigned thread_;
  bool vectors_, second_pass_ = false;
  const bool in_halves_;
  Vector held_[kHeld];
  Reach<Word> own_lines_[kHeld];
};

}  // namespace xdnn::gpu
