// Layer norm and RMS norm. A team of threads holds a row in its registers, so each array is read
// once. A block's teams take one band of rows after another, while the next bands are on their way.
#include <bit>
#include <cfloat>

#include "cuda/norm/blocks.h"
#include "cuda/norm/norms.h"
#include "gpu/norm/channel_formulas.h"

namespace xdnn::cuda {
namespace norm {
namespace {

constexpr int kWarp = 32, kMostVectors = 3;

// What both directions have. Member m of a team holds the vectors m, m + team, ... of its row.
struct Rows {
  static constexpr int kThreads = kBlockThreads, kAhead = 2;
  Index rows;
  int pitch;          // The vectors in a row.
  int team_bits;      // A team has 2^team_bits threads.
  int blocks, bands;  // Block b takes the bands b, b + blocks, ...
  int arrays, ahead;
  bool backward;
  // x, then whichever of these there are: the residual or dy, and the addend.
  const uint4* sources[3];
  uint4* result;
  FloatArray scale;
  // That of x, unless x is f32. Then y may have 16 bits, and half a vector for each one of x.
  DType y_type;
  bool centred;
  float length, epsilon, epsilon_outside;

  template <class T>
  XDNN_DEVICE bool narrows() const {
    return std::is_same_v<T, float> && y_type != DType::kF32;
  }
};

template <class T, int kVectors>
class Team {
 public:
  static constexpr int kColumns = kPerVector<T>;
  using Row = Values<T>[kVectors];

  XDNN_DEVICE Team(Item item, const Rows& plan)
      : size(1 << plan.team_bits),
        member(item.thread() & (size - 1)),
        number(item.thread() >> plan.team_bits),
        item_(item),
        plan_(plan) {
    for (int band = 0; band < plan.ahead; ++band) fetch(band);
  }

  const int size, member, number;

  XDNN_DEVICE bool has(int vector) const { return member + vector * size < plan_.pitch; }

  XDNN_DEVICE void load_parameter(const FloatArray& array, Row& values) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int first = 0; first < kColumns; first += 4) {
        const Float4 quad =
            has(v) ? array.load((member + v * size) * kColumns + first, 4) : Float4{};
#pragma unroll
        for (int i = 0; i < 4; ++i) values[v][first + i] = quad[i];
      }
    }
  }

  // Calls `body(slot, offset, exists)` for each band. Vector v of array a is in the slot's sheet
  // `a * kVectors + v`, and at `offset + v * size`. The whole block calls it, even past the last
  // row.
  template <class Body>
  XDNN_DEVICE void for_bands(Body body) const {
#pragma unroll 1
    for (int band = 0; band < plan_.bands && first_row(band) < plan_.rows; ++band) {
      plan_.ahead == Rows::kAhead ? await_batches<Rows::kAhead - 1>() : await_batches<0>();
      const Index row = first_row(band) + number;
      body(slot(band), row * plan_.pitch + member, row < plan_.rows);
      fetch(band + plan_.ahead);
    }
  }

  // Gives each member the same totals.
  template <int kCount>
  XDNN_DEVICE void sum(float (&values)[kCount]) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= size) return;
#pragma unroll
      for (float& value : values) value += __shfl_xor_sync(~0u, value, distance);
    }
    if (size == kWarp) return;
    // Two tables take turns, so that one barrier is enough.
    float* const table =
        item_.local<float>() + (is_second_table_ = !is_second_table_) * kBlockThreads;
    const int warp = item_.thread() / kWarp, warps = size / kWarp;
    if (item_.thread() % kWarp == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) table[i * kWarp + warp] = values[i];
    }
    item_.barrier();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = table[i * kWarp + number * warps + (member & (warps - 1))];
      for (int distance = 1; distance < warps; distance *= 2)
        values[i] += __shfl_xor_sync(~0u, values[i], distance);
    }
  }

  // Subtracts the mean in two steps, since one f32 is too coarse for a mean far above the spread.
  // A flat row becomes exactly 0, and the vectors past its end stay so.
  XDNN_DEVICE void centre(Row& row) {
    const float share = 1 / plan_.length;
    float rough[] = {total([&](int v, int i, float sum) { return fmaf(row[v][i], share, sum); })};
    sum(rough);
    subtract(row, fminf(fmaxf(rough[0], -FLT_MAX), FLT_MAX));
    float rest[] = {total([&](int v, int i, float sum) { return sum + row[v][i]; })};
    sum(rest);
    // The division is corrected once, and is then exact wherever the quotient is an f32.
    const float mean = rest[0] * share;
    subtract(row, fmaf(fmaf(-mean, plan_.length, rest[0]), share, mean));
  }

  // This member's sum, where `add(v, i, sum)` adds the term of one value.
  template <class Add>
  static XDNN_DEVICE float total(Add add) {
    float all = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) sum = add(v, i, sum);
      all = v ? all + sum : sum;
    }
    return all;
  }

 private:
  XDNN_DEVICE Index first_row(int band) const {
    return (Index{band} * plan_.blocks + item_.group()) * (kBlockThreads >> plan_.team_bits);
  }

  // The first sheet is for `sum`.
  XDNN_DEVICE Slot slot(int band) const {
    return Slot::in_sheet(item_, 1 + (band & (plan_.ahead - 1)) * plan_.arrays * kVectors);
  }

  XDNN_DEVICE void fetch(int band) const {
    const Index row = first_row(band) + number;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (row >= plan_.rows || !has(v)) break;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        const Index at = row * plan_.pitch + member + v * size;
        const Slot target = slot(band) + (a * kVectors + v);
        if (a == 1 && plan_.backward && plan_.template narrows<T>())
          target.start_copy(reinterpret_cast<const uint2*>(plan_.sources[a]) + at);
        else if (a < plan_.arrays)
          target.start_copy(plan_.sources[a] + at, Reuse::none());
      }
    }
    end_batch();
  }

  XDNN_DEVICE void subtract(Row& row, float amount) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const float own = has(v) ? amount : 0;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) row[v][i] -= own;
    }
  }

  Item item_;
  const Rows& plan_;
  bool is_second_table_ = false;
};

template <class T, int kVectors>
struct RowsForward : Rows {
  FloatArray bias;
  uint4* kept_sum;

  XDNN_DEVICE void store(Index at, const Values<T>& v) const {
    if constexpr (std::is_same_v<T, float>) {
      if (y_type == DType::kBF16)
        return write_quad(reinterpret_cast<BFloat16*>(result) + 4 * at, v);
      if (y_type == DType::kF16) return write_quad(reinterpret_cast<Float16*>(result) + 4 * at, v);
    }
    result[at] = pack<T>(v);
  }

  XDNN_DEVICE void operator()(Item item) const {
    Team<T, kVectors> team(item, *this);
    Values<T> factors[kVectors], shifts[kVectors];
    team.load_parameter(scale, factors), team.load_parameter(bias, shifts);
    team.for_bands([&](Slot slot, Index at, bool exists) {
      Values<T> row[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        uint4 bits = {};
        if (exists && team.has(v)) {
          bits = *(slot + v);
          if (arrays > 1) {
            Values<T> sum = unpack<T>(bits);
            add_vector<T>(sum, *(slot + (kVectors + v)));
            bits = pack<T>(sum);
            if (kept_sum) kept_sum[at + v * team.size] = bits;
          }
        }
        row[v] = unpack<T>(bits);
      }
      if (centred) team.centre(row);
      float squares[] = {
          team.total([&](int v, int i, float sum) { return fmaf(row[v][i], row[v][i], sum); })};
      team.sum(squares);
      const float inverse = Spread::of(squares[0] / length, epsilon, epsilon_outside).inverse;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (int i = 0; i < kPerVector<T>; ++i)
          row[v][i] = fmaf(row[v][i] * inverse, factors[v][i], shifts[v][i]);
        if (exists && team.has(v)) store(at + v * team.size, row[v]);
      }
    });
  }
};

// Each block leaves a record of its share of dscale and dbias, as pairs in the columns' order.
template <class T, int kVectors>
struct RowsBackward : Rows {
  static constexpr int kColumns = kPerVector<T>;
  float4* records;

  XDNN_DEVICE Values<T> unpack_dy(uint4 bits) const {
    if constexpr (std::is_same_v<T, float>) {
      if (y_type == DType::kBF16) return read_quad<BFloat16>(reinterpret_cast<const Byte*>(&bits));
      if (y_type == DType::kF16) return read_quad<Float16>(reinterpret_cast<const Byte*>(&bits));
    }
    return unpack<T>(bits);
  }

  XDNN_DEVICE void operator()(Item item) const {
    Team<T, kVectors> team(item, *this);
    Values<T> factors[kVectors];
    team.load_parameter(scale, factors);
    SumPairs<kColumns> gradients[kVectors];
    team.for_bands([&](Slot slot, Index at, bool exists) {
      const auto read = [&](int sheet, int v) {
        return exists && team.has(v) ? *(slot + (sheet + v)) : uint4{};
      };
      Values<T> row[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) row[v] = unpack<T>(read(0, v));
      if (centred) team.centre(row);
      float sums[3] = {};
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Values<T> dy = unpack_dy(read(kVectors, v));
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          const float g = __fmul_rn(dy[i], factors[v][i]);
          sums[0] += row[v][i] * row[v][i], sums[1] += g * row[v][i], sums[2] += g;
        }
      }
      team.sum(sums);
      const auto [root, inverse] = Spread::of(sums[0] / length, epsilon, epsilon_outside);
      const float slope = root == 0 ? 0 : -sums[1] / length / root;
      const float mean = centred ? sums[2] / length : 0;
      // dy is read again, since the registers cannot keep it.
      asm volatile("" ::: "memory");
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (!exists || !team.has(v)) break;
        Values<T> d = unpack_dy(read(kVectors, v));
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          const float normalised = row[v][i] * inverse;
          gradients[v].first(i) += d[i] * normalised, gradients[v].second(i) += d[i];
          d[i] = fmaf(normalised, slope, fmaf(d[i], factors[v][i], -mean)) * inverse;
        }
        if (arrays > 2) add_vector<T>(d, *(slot + (2 * kVectors + v)));
        result[at + v * team.size] = pack<T>(d);
      }
    });
    constexpr int kPieces = SumPairs<kColumns>::kPieces;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      sum_down(item, gradients[v], team.number, kBlockThreads >> team_bits, team.size);
      if (team.number > 0 || !team.has(v)) continue;
      float4* const own = records + (item.group() * pitch + team.member + v * team.size) * kPieces;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) own[i] = gradients[v].pieces[i];
    }
  }
};

// A block adds up `kLanes` pieces of all records.
struct AddRecords {
  static constexpr int kThreads = kBlockThreads, kLanes = 8, kRows = kThreads / kLanes;
  const float4* records;
  int count, pieces;
  float *dscale, *dbias;

  XDNN_DEVICE void operator()(Item item) const {
    const int row = item.thread() / kLanes, piece = item.group() * kLanes + item.thread() % kLanes;
    SumPairs<2> sums;
#pragma unroll 4
    for (int i = piece < pieces ? row : count; i < count; i += kRows)
      sums.add(0, records[Index{i} * pieces + piece]);
    sum_down(item, sums, row, kRows, kLanes);
    if (row > 0 || piece >= pieces) return;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      dscale[2 * piece + i] = sums.first(i), dbias[2 * piece + i] = sums.second(i);
  }
};

// The forward pass's result, or its cotangent.
const Array& y_of(const Norm& problem) { return problem.backward ? problem.dy : problem.result; }
Index row_length(const Norm& problem) { return problem.x.elements(problem.first_axis()); }
Index row_vectors(const Norm& problem) {
  return row_length(problem) * size_of(problem.x.type) / Index{sizeof(uint4)};
}

void enqueue(const Norm& problem, Stream& stream) {
  constexpr Index kMostBands = 256;  // A thread's sum of more terms would lose accuracy.
  const Index length = row_length(problem), pitch = row_vectors(problem);
  const Index rows = problem.x.elements() / length;
  // The length alone decides, so that a row's bits do not depend on how many rows there are.
  const Index team = std::bit_ceil(std::uint64_t(ceil_div(pitch, kMostVectors)));
  const Index held = larger(ceil_div(pitch, team), 2), bands = ceil_div(rows, kBlockThreads / team);
  const auto blocks_on = [&](Index multiprocessors) {
    return smaller(bands, round_up(ceil_div(bands, kMostBands), multiprocessors));
  };
  const Index most_blocks = smaller(bands, ceil_div(bands, kMostBands) + kMostMultiprocessors);
  auto* const records =
      problem.backward ? stream.workspace<float4>(most_blocks * length / 2) : nullptr;
  if (stream.is_dry()) return;

  const Device device = Device::current();
  const Index blocks = blocks_on(device.multiprocessors);
  const Array &second = problem.backward ? problem.dy : problem.residual,
              addend = addend_of(problem);
  const int arrays = 1 + bool(second.data) + bool(addend.data);
  const int ahead = 1 + Rows::kAhead * arrays * held <= device.sheets ? Rows::kAhead : 1;
  const Rows plan = {.rows = rows,
                     .pitch = int(pitch),
                     .team_bits = std::countr_zero(std::uint64_t(team)),
                     .blocks = int(blocks),
                     .bands = int(ceil_div(bands, blocks)),
                     .arrays = arrays,
                     .ahead = ahead,
                     .backward = problem.backward,
                     .sources = {vectors(problem.x), vectors(second), vectors(addend)},
                     .result = vectors(problem.result),
                     .scale = {problem.scale, length},
                     .y_type = y_of(problem).type,
                     .centred = problem.centred,
                     .length = float(length),
                     .epsilon = problem.epsilon,
                     .epsilon_outside = problem.epsilon_outside};
  const auto launch = [&](const auto& kernel) {
    launch_blocks(kernel, device, blocks, 1 + ahead * arrays * held, false, stream);
  };
  const auto launch_holding = [&]<class T, int kVectors>(T, Constant<kVectors>) {
    if (problem.backward) return launch(RowsBackward<T, kVectors>{plan, records});
    launch(RowsForward<T, kVectors>{plan, {problem.bias, length}, vectors(problem.sum)});
  };
  with_float(problem.x.type, [&](auto type) {
    held == 2 ? launch_holding(type, Constant<2>{}) : launch_holding(type, Constant<3>{});
  });
  if (!problem.backward) return;
  stream.launch(AddRecords{records, int(blocks), int(length / 2), floats(problem.dscale),
                           floats(problem.dbias)},
                ceil_div(length / 2, AddRecords::kLanes), kSheetBytes);
}

}  // namespace
}  // namespace norm

Launch plan_norm(const Norm& problem) {
  const Index length = norm::row_length(problem);
  const DType type = problem.x.type;
  const Array &y = norm::y_of(problem), &other = problem.backward ? problem.result : problem.sum;
  const bool has_types = norm::are_vectors_of(type, {&problem.x, &problem.residual, &other}) &&
                         norm::are_vectors_of(y.type, {&y}) &&
                         (y.type == type || (type == DType::kF32 &&
                                             (y.type == DType::kBF16 || y.type == DType::kF16)));
  const bool suits = norm::is_plain(problem) && has_types &&
                     length * size_of(problem.x.type) % sizeof(uint4) == 0 &&
                     problem.scale.elements() == length &&
                     norm::row_vectors(problem) <= norm::kMostVectors * norm::kBlockThreads;
  if (!suits) return {};
  return [&problem](Stream& stream) { norm::enqueue(problem, stream); };
}

}  // namespace xdnn::cuda
