// Layer norm and RMS norm, which read each array once. `teams.h` describes how they share the rows.
#include <bit>

#include "cuda/norm/norms.h"
#include "cuda/norm/teams.h"

namespace xdnn::cuda {
namespace norm {
namespace {

constexpr int kMostVectors = 3;  // Of a row in one thread. More would spill in the backward pass.

// A band has x, and perhaps the residual.
template <class T, int kVectors>
struct RowsForward : Rows {
  Parameter bias;
  const uint4* residual;
  uint4* kept_sum;

  XDNN_DEVICE void store(unsigned at, const Values<T>& v) const {
    if constexpr (std::is_same_v<T, float>) {
      if (y_type == DType::kBF16)
        return write_quad(reinterpret_cast<BFloat16*>(reinterpret_cast<uint2*>(result) + at), v);
      if (y_type == DType::kF16)
        return write_quad(reinterpret_cast<Float16*>(reinterpret_cast<uint2*>(result) + at), v);
    }
    result[at] = pack<T>(v);
  }

  XDNN_DEVICE void operator()(Item item) const {
    Team<T, kVectors> team(item, *this, residual ? 2 : 1);
    const auto fetch = [&](Slot slot, unsigned at) {
      slot.start_copy(x + at, Reuse::none());
      if (residual) (slot + kVectors).start_copy(residual + at, Reuse::none());
    };
    Values<T> factors[kVectors], shifts[kVectors];
    team.load(scale, factors), team.load(bias, shifts);
    team.start(fetch);
    team.for_bands(fetch, [&](Slot slot, unsigned at, bool exists, auto release) {
      uint4 bits[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) bits[v] = exists && team.has(v) ? *(slot + v) : uint4{};
      if (residual) {
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          if (!exists || !team.has(v)) continue;
          Values<T> sum = unpack<T>(bits[v]);
          add_vector<T>(sum, *(slot + (kVectors + v)));
          bits[v] = pack<T>(sum);
          if (kept_sum) kept_sum[at + v * team.size] = bits[v];
        }
      }
      Values<T> row[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) row[v] = unpack<T>(bits[v]);
      release();
      if (centred) team.move_near_zero(row);
      Pack<float, 2> sums = {};
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (float deviation : row[v].at) sums[0] += deviation, sums[1] += deviation * deviation;
      }
      team.sum(sums);
      const float inverse = spread_of(centred ? sums[0] : 0, sums[1]).inverse;
      const float offset = centred ? -sums[0] * share * inverse : -0.f;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (int i = 0; i < kPerVector<T>; ++i)
          row[v][i] = fmaf(fmaf(row[v][i], inverse, offset), factors[v][i], shifts[v][i]);
        if (exists && team.has(v)) store(at + v * team.size, row[v]);
      }
    });
  }
};

// A band has x, dy, and perhaps the addend. Each block leaves a record of its share of dscale and
// dbias, as pairs in the columns' order.
template <class T, int kVectors>
struct RowsBackward : Rows {
  static constexpr int kColumns = kPerVector<T>;
  const uint4 *dy, *addend;
  float4* records;

  XDNN_DEVICE Values<T> unpack_dy(uint4 bits) const {
    if constexpr (std::is_same_v<T, float>) {
      if (y_type == DType::kBF16) return read_quad<BFloat16>(reinterpret_cast<const Byte*>(&bits));
      if (y_type == DType::kF16) return read_quad<Float16>(reinterpret_cast<const Byte*>(&bits));
    }
    return unpack<T>(bits);
  }

  XDNN_DEVICE void operator()(Item item) const {
    Team<T, kVectors> team(item, *this, addend ? 3 : 2);
    const auto fetch = [&](Slot slot, unsigned at) {
      slot.start_copy(x + at, Reuse::none());
      if (std::is_same_v<T, float> && y_type != DType::kF32)
        (slot + kVectors).start_copy(reinterpret_cast<const uint2*>(dy) + at);
      else
        (slot + kVectors).start_copy(dy + at, Reuse::none());
      if (addend) (slot + 2 * kVectors).start_copy(addend + at, Reuse::none());
    };
    Values<T> factors[kVectors];
    team.load(scale, factors);
    team.start(fetch);
    SumPairs<kColumns> gradients[kVectors];
    team.for_bands(fetch, [&](Slot slot, unsigned at, bool exists, auto release) {
      const auto read = [&](int sheet, int v) {
        return exists && team.has(v) ? *(slot + (sheet + v)) : uint4{};
      };
      Values<T> row[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) row[v] = unpack<T>(read(0, v));
      if (centred) team.move_near_zero(row);
      Float4 sums = {};
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Values<T> d = unpack_dy(read(kVectors, v));
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          const float g = d[i] * factors[v][i];
          sums[0] += row[v][i], sums[1] += row[v][i] * row[v][i];
          sums[2] += g, sums[3] += g * row[v][i];
        }
      }
      team.sum(sums);
      const auto [root, inverse] = spread_of(centred ? sums[0] : 0, sums[1]);
      const float rest = centred ? sums[0] * share : 0, mean = centred ? sums[2] * share : 0;
      const float slope = root == 0 ? 0 : (rest * mean - sums[3] * share) / root;
      // dy is read again, since the registers cannot keep it.
      asm volatile("" ::: "memory");
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (!exists || !team.has(v)) break;
        Values<T> d = unpack_dy(*(slot + (kVectors + v)));
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          const float normalised = fmaf(row[v][i], inverse, -rest * inverse);
          gradients[v].first(i) += d[i] * normalised, gradients[v].second(i) += d[i];
          d[i] = fmaf(normalised, slope, fmaf(d[i], factors[v][i], -mean)) * inverse;
        }
        if (addend) add_vector<T>(d, *(slot + (2 * kVectors + v)));
        result[at + v * team.size] = pack<T>(d);
      }
      release();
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
  const Array addend = addend_of(problem);
  const int arrays = 1 + problem.backward + (problem.residual.data || addend.data);
  const int ahead = 1 + Rows::kAhead * arrays * held <= device.sheets ? Rows::kAhead : 1;
  const auto parameter = [](const Array& array) {
    return Parameter{vectors(array), array.type == DType::kF32};
  };
  const Rows plan = {.rows = int(rows),
                     .pitch = int(pitch),
                     .team_bits = std::countr_zero(std::uint64_t(team)),
                     .rows_apart = int(blocks * kBlockThreads / team),
                     .ahead = ahead,
                     .x = vectors(problem.x),
                     .result = vectors(problem.result),
                     .scale = parameter(problem.scale),
                     .y_type = y_of(problem).type,
                     .centred = problem.centred,
                     .share = 1 / float(length),
                     .origin_share = 1 / float(team * (length / pitch)),
                     .epsilon = problem.epsilon,
                     .epsilon_outside = problem.epsilon_outside};
  const auto launch = [&](const auto& kernel) {
    launch_blocks(kernel, device, blocks, 1 + ahead * arrays * held, false, stream);
  };
  const auto launch_holding = [&]<class T, int kVectors>(T, Constant<kVectors>) {
    if (problem.backward)
      return launch(RowsBackward<T, kVectors>{plan, vectors(problem.dy), vectors(addend), records});
    launch(RowsForward<T, kVectors>{plan, parameter(problem.bias), vectors(problem.residual),
                                    vectors(problem.sum)});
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
  using norm::are_vectors_of;
  const DType type = problem.x.type;
  const auto has_type_or = [&](DType other, const Array& array) {
    return are_vectors_of(type, {&array}) || are_vectors_of(other, {&array});
  };
  const Array &y = norm::y_of(problem), &like_x = problem.backward ? problem.result : problem.sum;
  const bool has_types =
      are_vectors_of(type, {&problem.x, &problem.residual, &like_x}) &&
      has_type_or(DType::kF32, problem.scale) && has_type_or(DType::kF32, problem.bias) &&
      has_type_or(type == DType::kF32 && is_float(y.type) && size_of(y.type) == 2 ? y.type : type,
                  y);
  const Index length = norm::row_length(problem), pitch = norm::row_vectors(problem);
  // Offsets and rows are counted in 32 bits.
  const bool suits = norm::is_plain(problem) && has_types && problem.scale.elements() == length &&
                     length * size_of(type) % sizeof(uint4) == 0 &&
                     pitch <= norm::kMostVectors * norm::kBlockThreads &&
                     problem.x.elements() / length * pitch < Index{1} << 30;
  if (!suits) return {};
  return [&problem](Stream& stream) { norm::enqueue(problem, stream); };
}

}  // namespace xdnn::cuda
