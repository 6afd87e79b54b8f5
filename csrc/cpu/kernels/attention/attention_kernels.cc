// The kernels that attention runs between its products: contracts/attention.h says what each does.
#include "cpu/kernels/attention/weights.h"

namespace xdnn::cpu {
namespace {

template <class Body>
XDNN_INLINE void with_narrow_float(DType type, Body body) {
  if (type == DType::kBF16) return body(TypeTag<DType::kBF16>{});
  if (type == DType::kF16) return body(TypeTag<DType::kF16>{});
  body(TypeTag<DType::kF32>{});
}

template <int... Lane>
XDNN_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

XDNN_INLINE Ints lane_numbers() {
  return lane_numbers(std::make_integer_sequence<int, kWordLanes>{});
}

// Not 0 where a boolean is set. `stride` is 0 or 1.
XDNN_INLINE Ints load_flags(const Byte* row, Index stride, Index first, Index count) {
  return stride ? load_integers<DType::kU8>(row + first, count) : Ints{} + *row;
}

template <DType BiasType>
[[gnu::flatten, gnu::noinline]] void adjust_rows(const Adjustment a) {
  const Index columns = round_up(a.keys, kCellKeys);
  const auto clamped = [&](Index column) { return int(larger(smaller(column, a.keys), 0)); };
  for (Index m = 0; m < a.rows; ++m) {
    const int low = clamped(a.first + m);
    const int high = m < a.row_limit ? clamped(smaller(a.last + m + 1, a.key_limit)) : 0;
    const Byte* mask = a.mask.data ? a.mask.data + m * a.mask.row_stride : nullptr;
    const Byte* bias =
        a.bias.data ? a.bias.data + m * a.bias.row_stride * size_of(BiasType) : nullptr;
    Byte* scores = a.scores[m];
    for_vectors<kWordLanes>(a.keys, [&](Index first, auto count) {
      const Ints column = lane_numbers() + int(first);
      Ints allowed = mask ? load_flags(mask, a.mask.column_stride, first, count) : Ints{} + 1;
      allowed = column >= low ? allowed : Ints{};
      allowed = column < high ? allowed : Ints{};
      Floats score = load<Floats>(scores + 4 * first) * a.scale, filled = splat(a.fill);
      if (bias) {
        Floats addend = a.bias.column_stride
                            ? load_as<float, BiasType>(bias + first * size_of(BiasType), count)
                            : splat(load_as<float, BiasType>(bias, 1)[0]);
        // No other input can bring a NaN with bits in its low half, which `rounded` would lose.
        addend = addend == addend ? addend : splat(Math<float>::kNan);
        score += addend;
        if (a.bias_after_mask) filled += addend;
      }
      score = allowed != 0 ? score : filled;
      if (count < kWordLanes) score = column < int(a.keys) ? score : splat(kMinusInfinity);
      store(scores + 4 * first, score);
      if (a.allowed.data) store(a.allowed[m] + 4 * first, allowed != 0);
    });
    for (Index first = round_up(a.keys, kWordLanes); first < columns; first += kWordLanes) {
      store(scores + 4 * first, splat(kMinusInfinity));
      if (a.allowed.data) store(a.allowed[m] + 4 * first, Ints{});
    }
  }
}

void adjust(const Adjustment& a) {
  with_narrow_float(a.bias.type, [&](auto type) { adjust_rows<type()>(a); });
}

[[gnu::flatten]] void widen_flags(Rows to, const Matrix& flags, Index rows, Index columns,
                                  float factor) {
  for (Index m = 0; m < rows; ++m) {
    const Byte* row = flags.data + m * flags.row_stride;
    for_vectors<kWordLanes>(columns, [&](Index first, auto count) {
      const Ints set = load_flags(row, flags.column_stride, first, count);
      store(to[m] + 4 * first, set != 0 ? splat(factor) : Floats{});
    });
    for (Index first = round_up(columns, kWordLanes); first % kCellKeys; first += kWordLanes)
      store(to[m] + 4 * first, Floats{});
  }
}

[[gnu::flatten]] void multiply_rows(float* to, const Matrix& a, const Matrix& b,
                                    const Matrix& remainder, const float* inverse_totals,
                                    Index rows, Index columns) {
  with_narrow_float(a.type, [&](auto type) {
    constexpr DType kType = type();
    for (Index m = 0; m < rows; ++m) {
      const Byte* left = a.data + m * a.row_stride * size_of(kType);
      const Byte* right = b.data + m * b.row_stride * size_of(kType);
      const Byte* rest = remainder.data ? remainder.data + 2 * m * remainder.row_stride : nullptr;
      const bool in_order = inverse_totals[m] == 1;
      Floats sums = {};
      for_vectors<kWordLanes>(columns, [&](Index first, auto count) {
        const Floats x = load_as<float, kType>(left + first * size_of(kType), count);
        Floats y = load_as<float, kType>(right + first * size_of(kType), count);
        if (rest) y += load_as<float, DType::kBF16>(rest + 2 * first, count);
        if (!in_order) sums += x * y;
        for (int lane = 0; in_order && lane < count; ++lane)
          sums = Simd::add_product_in_place(sums, splat(x[lane]), splat(y[lane]));
      });
      to[m] = in_order ? sums[0] : add_across_lanes(sums);
    }
  });
}

[[gnu::flatten]] void add_rows(Rows to, Rows from, Index rows, Index columns) {
  for (Index m = 0; m < rows; ++m) {
    for_vectors<kWordLanes>(columns, [&](Index first, auto count) {
      const Floats sum = load_first<Floats>(to[m] + 4 * first, 4 * count) +
                         load_first<Floats>(from[m] + 4 * first, 4 * count);
      store_first(to[m] + 4 * first, sum, 4 * count);
    });
  }
}

// `values(first, count)` gives the vector that begins at a column.
template <DType Type, class Values>
XDNN_INLINE void store_row(Byte* to, Index columns, Values values) {
  Index first = 0;
  for (; first + 2 * kWordLanes <= columns; first += 2 * kWordLanes) {
    store_pair<Type>(to + first * size_of(Type), values(first, kWordLanes),
                     values(first + kWordLanes, kWordLanes));
  }
  for (; first < columns; first += kWordLanes) {
    const Index count = smaller(columns - first, kWordLanes);
    store_as<float, Type>(to + first * size_of(Type), values(first, count), count);
  }
}

[[gnu::flatten]] void store_rows(const RowStore& arguments) {
  const RowStore s = arguments;
  with_narrow_float(s.type, [&](auto type) {
    constexpr DType kType = type();
    for (Index m = 0; m < s.rows; ++m) {
      const float factor = s.row_factors ? s.row_factors[m] : s.factor;
      const auto exact = [&](Index first, Index) {
        return load<Floats>(s.from[m] + 4 * first) * factor;
      };
      store_row<kType>(s.to[m], s.columns, exact);
      if (kType == DType::kF32 || !s.remainders.data) continue;
      store_row<DType::kBF16>(s.remainders[m], s.columns, [&](Index first, Index count) {
        const Floats lost =
            exact(first, count) - load_as<float, kType>(s.to[m] + first * size_of(kType), count);
        // Nothing that is not finite has a remainder.
        return Math<float>::abs(lost) < Math<float>::kInfinity ? lost : Floats{};
      });
    }
  });
}

[[gnu::flatten]] ValueRange value_range(const Matrix& matrix, Index rows, Index columns) {
  // As integers, floats of one sign are ordered by size, with NaN beyond infinity. Flipping the
  // other bits of the negative ones orders them all.
  const auto ordered = [](auto bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  Ints lows = Ints{} + INT32_MAX, highs = Ints{} + INT32_MIN;
  with_narrow_float(matrix.type, [&](auto type) {
    constexpr DType kType = type();
    for (Index m = 0; m < rows; ++m) {
      const Byte* row = matrix.data + m * matrix.row_stride * size_of(kType);
      for_vectors<kWordLanes>(columns, [&](Index first, auto count) {
        Ints v = ordered(Ints(load_as<float, kType>(row + first * size_of(kType), count)));
        if (count < kWordLanes) v = lane_numbers() < int(count) ? v : Ints{} + v[0];
        lows = v < lows ? v : lows;
        highs = v > highs ? v : highs;
      });
    }
  });
  std::int32_t least = INT32_MAX, most = INT32_MIN;
  for (int lane = 0; lane < kWordLanes; ++lane) {
    least = lows[lane] < least ? lows[lane] : least;
    most = highs[lane] > most ? highs[lane] : most;
  }
  if (least > most) return {0, 0};
  const float low = bits_as<float>(ordered(least)), high = bits_as<float>(ordered(most));
  return low <= high ? ValueRange{low, high} : ValueRange{kMinusInfinity, -kMinusInfinity};
}

}  // namespace

namespace XDNN_ISA {

extern const AttentionKernels kAttentionKernels = {
    adjust, widen_flags, weigh, differentiate, multiply_rows, add_rows, store_rows, value_range};

}  // namespace XDNN_ISA
}  // namespace xdnn::cpu
