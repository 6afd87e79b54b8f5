// Winograd's transforms. contracts/winograd.h says what they compute.
//
// F(2, 3) has the points 0, 1, -1 and infinity. F(4, 3) has 0, a, -a, b, -b and infinity, and
// F(3, 3) the same without infinity, which only serves a fourth output.
#include "cpu/kernels/contracts/winograd.h"
#include "cpu/kernels/simd/numbers.h"

namespace xdnn::cpu {
namespace {

template <int Size>
struct Points {
  static constexpr int kCount = Size + kWinogradTaps - 1, kPairs = (kCount - 1) / 2;
  static constexpr bool kInfinity = kCount % 2 == 0;

  // The points a and b. With one on each side of 1, their powers stay near 1 and round less than
  // those of 1 and 2.
  static constexpr float pair(int i) { return kPairs == 1 ? 1 : i == 0 ? 0.625f : 1.5f; }
  static constexpr float square(int i) { return pair(i) * pair(i); }

  // One over the product of a point's differences from the other finite ones.
  static constexpr float kZeroWeight = kPairs == 1 ? -1 : 1 / (square(0) * square(1));
  static constexpr float weight(int i) {
    return kPairs == 1 ? 0.5f : 1 / (2 * square(i) * (square(i) - square(1 - i)));
  }
};

// Each struct below is a `Step`: a transform along one axis, from `kIn` vectors to `kOut`.

// The transform of the inputs. For each point, it weights them with the coefficients of the
// polynomial whose roots are all the other points.
template <int Size>
struct Interpolate {
  using P = Points<Size>;
  static constexpr int kIn = P::kCount, kOut = P::kCount;

  static XDNN_INLINE void apply(const Floats* in, Floats* out) {
    if constexpr (P::kPairs == 1) {
      out[0] = in[2] - in[0], out[1] = in[2] + in[1];
      out[2] = in[2] - in[1], out[3] = in[3] - in[1];
    } else {
      constexpr float kSum = P::square(0) + P::square(1), kProduct = P::square(0) * P::square(1);
      out[0] = in[4] - kSum * in[2] + kProduct * in[0];
      XDNN_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Floats even = in[4] - P::square(1 - i) * in[2];
        const Floats odd = in[3] - P::square(1 - i) * in[1];
        out[1 + 2 * i] = even + P::pair(i) * odd, out[2 + 2 * i] = even - P::pair(i) * odd;
      }
      if constexpr (P::kInfinity) out[5] = in[5] - kSum * in[3] + kProduct * in[1];
    }
  }
};

// Evaluates a polynomial with `Terms` coefficients at each point, times the point's weight if
// `Weighted`.
template <int Size, int Terms, bool Weighted>
struct Evaluate {
  using P = Points<Size>;
  static constexpr int kIn = Terms, kOut = P::kCount;

  static XDNN_INLINE void apply(const Floats* in, Floats* out) {
    out[0] = in[0] * (Weighted ? P::kZeroWeight : 1);
    XDNN_UNROLL
    for (int i = 0; i < P::kPairs; ++i) {
      const float weight = Weighted ? P::weight(i) : 1;
      Floats even = in[0], odd = in[1];
      if constexpr (Terms > 2) even += P::square(i) * in[2];
      if constexpr (Terms > 3) odd += P::square(i) * in[3];
      out[1 + 2 * i] = weight * even + weight * P::pair(i) * odd;
      out[2 + 2 * i] = weight * even - weight * P::pair(i) * odd;
    }
    if constexpr (P::kInfinity) out[kOut - 1] = in[Terms - 1];
  }
};

// The transpose of Evaluate.
template <int Size, int Terms, bool Weighted>
struct Collect {
  using P = Points<Size>;
  static constexpr int kIn = P::kCount, kOut = Terms;

  static XDNN_INLINE void apply(const Floats* in, Floats* out) {
    // Adding to minus zero costs no instruction.
    XDNN_UNROLL
    for (int term = 1; term < Terms; ++term) out[term] = -Floats{};
    out[0] = in[0] * (Weighted ? P::kZeroWeight : 1);
    if constexpr (P::kInfinity) out[Terms - 1] = in[kIn - 1];
    XDNN_UNROLL
    for (int i = 0; i < P::kPairs; ++i) {
      const Floats even = in[1 + 2 * i] + in[2 + 2 * i], odd = in[1 + 2 * i] - in[2 + 2 * i];
      float factor = Weighted ? P::weight(i) : 1;
      XDNN_UNROLL
      for (int term = 0; term < Terms; ++term, factor *= P::pair(i))
        out[term] += factor * (term % 2 ? odd : even);
    }
  }
};

// Takes `read(index)` through the step along each axis, and to `write(index, vector)`.
template <class Step, int Rank, class Read, class Write>
XDNN_INLINE void along_axes(Read read, Write write) {
  constexpr int kIn = Step::kIn, kOut = Step::kOut, kLines = Rank == 2 ? kIn : 1;
  Floats lines[kLines][kOut], in[kIn], out[kOut];
  XDNN_UNROLL
  for (int line = 0; line < kLines; ++line) {
    XDNN_UNROLL
    for (int i = 0; i < kIn; ++i) in[i] = read(line * kIn + i);
    Step::apply(in, lines[line]);
  }
  XDNN_UNROLL
  for (int column = 0; column < kOut; ++column) {
    if constexpr (Rank == 1) {
      write(column, lines[0][column]);
    } else {
      XDNN_UNROLL
      for (int i = 0; i < kIn; ++i) in[i] = lines[i][column];
      Step::apply(in, out);
      XDNN_UNROLL
      for (int i = 0; i < kOut; ++i) write(i * kOut + column, out[i]);
    }
  }
}

// Hides a pointer's history from the compiler, which would otherwise keep one for each point of a
// tile, on the stack.
XDNN_INLINE Byte* opaque(Byte* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <class Step, int Rank, DType Type>
[[gnu::flatten, gnu::noinline]] void vectors_to_points(const Byte* const* values, Index first,
                                                       Index vectors, Rows points) {
  for (Index vector = 0; vector < vectors; ++vector) {
    const Index offset = (first + vector * kWordLanes) * size_of(Type);
    Byte* const origin = opaque(points.data + vector * kVectorBytes);
    along_axes<Step, Rank>(
        [&](int i) { return load_as<float, Type>(values[i] + offset, kWordLanes); },
        [&](int i, Floats v) { store(origin + i * points.stride, v); });
  }
}

[[gnu::noinline]] void pad_to_vectors(Words* to, const Byte* const* rows, Index count, Index offset,
                                      Index bytes) {
  for (Index i = 0; i < count; ++i) {
    to[i] = Words{};
    Simd::copy_few(to + i, rows[i] + offset, bytes);
  }
}

template <class Step, int Rank, DType Type>
void to_points(const Byte* const* values, Index first, Index count, Rows points) {
  const Index vectors = count / kWordLanes, rest = count % kWordLanes;
  vectors_to_points<Step, Rank, Type>(values, first, vectors, points);
  if (rest == 0) return;
  constexpr int kValues = Rank == 2 ? Step::kIn * Step::kIn : Step::kIn;
  Words padded[kValues];
  const Byte* rows[kValues];
  for (int i = 0; i < kValues; ++i) rows[i] = reinterpret_cast<const Byte*>(padded + i);
  pad_to_vectors(padded, values, kValues, (first + count - rest) * size_of(Type),
                 rest * size_of(Type));
  vectors_to_points<Step, Rank, Type>(rows, 0, 1,
                                      {points.data + vectors * kVectorBytes, points.stride});
}

template <class Step, int Rank>
[[gnu::flatten]] bool from_points(Rows points, Index count, Byte* const* values) {
  Ints lanes;
  for (int lane = 0; lane < kWordLanes; ++lane) lanes[lane] = lane;
  Floats poison = {};  // A lane stays 0 while its values are finite.
  for (Index first = 0; first < count; first += kWordLanes) {
    const Byte* origin = opaque(points.data + first * 4);
    Floats total = -Floats{};
    along_axes<Step, Rank>([&](int i) { return load<Floats>(origin + i * points.stride); },
                           [&](int i, Floats v) { store(values[i] + first * 4, v), total += v; });
    poison += lanes < std::int32_t(count - first) ? total * 0 : Floats{};
  }
  return sum_lanes<float>({poison, poison, poison, poison})[0] == 0;
}

template <int Size, int Rank, DType Type>
constexpr Transforms kTransforms = {
    .inputs = to_points<Interpolate<Size>, Rank, Type>,
    .taps = to_points<Evaluate<Size, kWinogradTaps, true>, Rank, DType::kF32>,
    .outputs = from_points<Collect<Size, Size, false>, Rank>,
    .tap_gradients = from_points<Collect<Size, kWinogradTaps, true>, Rank>,
    .output_gradients = to_points<Evaluate<Size, Size, false>, Rank, Type>};

}  // namespace

namespace XDNN_ISA {

Transforms find_transforms(Index size, Index rank, DType type) {
  Transforms found;
  constexpr int kBelow = kSmallestWinogradTile - 1;
  with_constant<kLargestWinogradTile - kBelow>(size - kBelow, [&](auto above) {
    with_constant<2>(rank, [&](auto axes) {
      constexpr int kSize = kBelow + decltype(above)::value;
      found = type == DType::kBF16  ? kTransforms<kSize, axes(), DType::kBF16>
              : type == DType::kF16 ? kTransforms<kSize, axes(), DType::kF16>
                                    : kTransforms<kSize, axes(), DType::kF32>;
    });
  });
  return found;
}

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
