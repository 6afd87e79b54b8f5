// How the blocks of a layer norm or an RMS norm share x.
//
// A team of threads holds a row in its registers: member m has the vectors m, m + size, and so on.
// A band has one row for each team of a block. Block b takes the bands b, b + blocks, and so on,
// while the next ones are on their way to shared memory.
#pragma once

#include "cuda/norm/blocks.h"
#include "gpu/norm/channel_formulas.h"

namespace xdnn::cuda::norm {

// A scale or a bias, in f32 or in the type of x.
struct Parameter {
  const uint4* data;
  bool wide;
};

// What both directions have.
struct Rows {
  static constexpr int kThreads = kBlockThreads, kAhead = 2;
  int rows, pitch;  // The pitch counts vectors.
  int team_bits;    // A team has 2^team_bits threads.
  int rows_apart;   // From one band of a block to its next.
  int ahead;        // The bands on their way: `kAhead`, or 1.
  const uint4* x;
  uint4* result;
  Parameter scale;
  // That of x, unless x is f32. Then y may have 16 bits, and half a vector for each one of x.
  DType y_type;
  bool centred;
  float share, origin_share;  // 1 over the values of a row, and of a team's first vectors.
  float epsilon, epsilon_outside;

  // From a row's sums of `x - origin` and of its square.
  XDNN_DEVICE Spread spread_of(float deviations, float squares) const {
    const float rest = deviations * share, square = squares * share;
    const float variance = is_finite(square) ? square - rest * rest : square;
    return Spread::of(variance < 0 ? 0 : variance, epsilon, epsilon_outside);
  }
};

template <class T, int kVectors>
class Team {
 public:
  static constexpr int kColumns = kPerVector<T>, kWarp = 32;
  using Row = Values<T>[kVectors];

  // A band takes `kVectors` sheets for each of so many arrays.
  XDNN_DEVICE Team(Item item, const Rows& plan, int arrays)
      : size(1 << plan.team_bits),
        member(item.thread() & (size - 1)),
        number(item.thread() >> plan.team_bits),
        item_(item),
        plan_(plan),
        band_sheets_(arrays * kVectors) {}

  const int size, member, number;

  // Every member has a first vector.
  XDNN_DEVICE bool has(int vector) const {
    return vector == 0 || member + vector * size < plan_.pitch;
  }

  XDNN_DEVICE void load(Parameter parameter, Row& values) const {
    const auto place = [&](int v) { return member + (has(v) ? v * size : 0); };
    if (parameter.wide) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (int i = 0; i < kColumns; i += 4) {
          const Float4 quad = unpack<float>(parameter.data[(place(v) * kColumns + i) / 4]);
#pragma unroll
          for (int j = 0; j < 4; ++j) values[v][i + j] = quad[j];
        }
      }
    } else {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) values[v] = unpack<T>(parameter.data[place(v)]);
    }
  }

  // Starts the copies of the first bands. `fetch(slot, offset)` starts those of one vector: its
  // first array goes to the slot, and each further one `kVectors` sheets on.
  template <class Fetch>
  XDNN_DEVICE void start(Fetch fetch) const {
#pragma unroll 1
    for (int i = 0; i < plan_.ahead; ++i)
      fetch_row(first_row() + number + i * plan_.rows_apart, i * band_sheets_, fetch);
  }

  // Calls `body(slot, offset, exists, release)` for each band, where vector v is at `slot + v` and
  // `offset + v * size`. Teams past the last row take part too. The body calls `release()` once it
  // has read the slot for the last time.
  template <class Fetch, class Body>
  XDNN_DEVICE void for_bands(Fetch fetch, Body body) const {
    int sheet = 0;
#pragma unroll 1
    for (int first = first_row(); first < plan_.rows; first += plan_.rows_apart) {
      if (plan_.ahead == 1) await_batches<0>();
      await_batches<Rows::kAhead - 1>();
      const int row = first + number;
      body(slot(sheet), offset(row), row < plan_.rows,
           [&] { fetch_row(row + plan_.ahead * plan_.rows_apart, sheet, fetch); });
      sheet = sheet + band_sheets_ == plan_.ahead * band_sheets_ ? 0 : sheet + band_sheets_;
    }
  }

  // Gives each member the same totals.
  template <int kCount>
  XDNN_DEVICE void sum(Pack<float, kCount>& values) {
    across_lanes(values, size);
    if (size <= kWarp) return;
    // Two tables take turns, so that one barrier is enough.
    auto* const table = reinterpret_cast<Pack<float, kCount>*>(item_.local<Float4>() + table_);
    table_ ^= kWarp;
    const int warps = size / kWarp;
    if (item_.thread() % kWarp == 0) table[item_.thread() / kWarp] = values;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + number), "r"(size) : "memory");
    values = table[number * warps + (member & (warps - 1))];
    across_lanes(values, warps);
  }

  // Subtracts an origin near the mean, and leaves the vectors past the row's end at 0.
  //
  // The origin is the mean of the members' first vectors, which are at least a third of the row.
  // Their count is a power of two and they add up in pairs, so a flat row becomes exactly 0.
  XDNN_DEVICE void move_near_zero(Row& row) {
    const float weight = plan_.origin_share;
    const auto of_four = [&](int first) {
      const float* const v = row[0].at + first;
      return total_of({v[0] * weight, v[1] * weight, v[2] * weight, v[3] * weight});
    };
    Pack<float, 1> origin = {of_four(0)};
    if constexpr (kColumns == 8) origin[0] += of_four(4);
    sum(origin);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const float own = has(v) ? origin[0] : 0;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) row[v][i] -= own;
    }
  }

 private:
  template <int kCount>
  static XDNN_DEVICE void across_lanes(Pack<float, kCount>& values, int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= lanes) return;
#pragma unroll
      for (float& value : values.at) value += __shfl_xor_sync(~0u, value, distance);
    }
  }

  XDNN_DEVICE int first_row() const { return item_.group() * (kBlockThreads >> plan_.team_bits); }
  XDNN_DEVICE unsigned offset(int row) const { return unsigned(row) * plan_.pitch + member; }
  // The first sheet is for `sum`.
  XDNN_DEVICE Slot slot(int sheet) const { return Slot::in_sheet(item_, 1 + sheet); }

  template <class Fetch>
  XDNN_DEVICE void fetch_row(int row, int sheet, Fetch fetch) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (row < plan_.rows && has(v)) fetch(slot(sheet + v), offset(row) + v * size);
    }
    end_batch();
  }

  Item item_;
  const Rows& plan_;
  int band_sheets_, table_ = 0;
};

}  // namespace xdnn::cuda::norm
