#include "cuda/norm/slabs.h"

#include <limits>
#include <numeric>

namespace xdnn::cuda::norm {
namespace {

struct Matrices {
  Index examples, rows, pitch, columns_per_lane;
  Index unit;  // The fewest lanes that hold whole groups.

  explicit Matrices(const ChannelNorm& problem)
      : examples(problem.x.elements() / problem.x.elements(problem.example_axes)),
        rows(problem.x.elements(problem.example_axes) / problem.channels()),
        columns_per_lane(sizeof(uint4) / size_of(problem.x.type)) {
    pitch = problem.channels() / columns_per_lane;
    unit = std::lcm(problem.group_size, columns_per_lane) / columns_per_lane;
  }

  Index most_lanes() const { return smaller(pitch, kBlockThreads / columns_per_lane); }
};

// In the time that a multiprocessor's forward pass takes for one vector. Fitted on an H200.
double cost(const Matrices& x, const Device& device, bool backward, Index lanes, Index parts) {
  constexpr double kBarrier = 3000, kBlock = 4000, kRecordVector = 0.3;
  constexpr Index kCachedVectors = 2'000'000;
  const Index slabs = ceil_div(x.pitch, lanes), blocks = x.examples * slabs * parts;
  // A piece of a row costs more than its vectors: most if it splits a sector of two, and else if it
  // splits a cache line of eight that has to come from memory.
  const auto splits = [&](Index unit) { return lanes % unit || x.pitch % unit; };
  const bool is_cached = !backward && x.examples * x.rows * x.pitch < kCachedVectors;
  const double waste = slabs == 1                ? 0
                       : splits(2)               ? 4
                       : splits(8) && !is_cached ? 1.5
                       : splits(4)               ? 0.75
                                                 : 0.25;
  const double row = (backward ? 1.7 : 1) * (double(lanes) + waste);
  const double records = kRecordVector * double(parts * lanes * x.columns_per_lane / 2);
  const double block = kBlock + row * double(ceil_div(x.rows, parts));
  return double(ceil_div(blocks, device.multiprocessors)) * block +
         (parts > 1 ? kBarrier + records : 0);
}

}  // namespace

bool Slabs::can_hold(const ChannelNorm& problem) {
  const Matrices x(problem);
  constexpr Index kLimit = Index{1} << 30;
  return problem.channels() % x.columns_per_lane == 0 && x.unit <= x.most_lanes() &&
         x.examples * x.rows * x.pitch < 4 * kLimit && x.rows < kLimit &&
         x.examples * problem.channels() < kLimit;
}

Index Slabs::record_count(const ChannelNorm& problem) {
  return kMostMultiprocessors * smaller(problem.channels(), kBlockThreads) / 2;
}

Slabs Slabs::plan(const ChannelNorm& problem, const Device& device, int arrays, float4* records) {
  const Matrices x(problem);
  Slabs best = {.rows = int(x.rows), .pitch = int(x.pitch), .arrays = arrays, .records = records};
  double lowest = std::numeric_limits<double>::infinity();
  for (Index lanes = x.unit; lanes <= x.most_lanes(); lanes += x.unit) {
    const Index slabs = ceil_div(x.pitch, lanes), band_rows = kBlockThreads / lanes;
    const Index most =
        smaller(device.multiprocessors / (x.examples * slabs), ceil_div(x.rows, band_rows));
    for (const Index parts : {Index{1}, larger(most, 1)}) {
      if (const double time = cost(x, device, problem.backward, lanes, parts); time < lowest) {
        lowest = time, best.lanes = int(lanes), best.slabs = int(slabs);
        best.parts = int(parts), best.band_rows = int(band_rows);
      }
    }
  }
  const Index room = (device.sheets - kScratchSheets) / arrays;
  const int ahead = problem.backward ? kAheadBackward : kAheadForward;
  best.ahead = room >= ahead ? ahead : 2;
  best.by_parts = Divisor64(best.parts), best.by_slabs = Divisor64(best.slabs);
  best.by_lanes = Divisor64(best.lanes);
  best.bands = int(ceil_div(x.rows, best.parts * best.band_rows));
  best.kept = int(larger(best.ahead, smaller(room, best.bands)));
  best.last_sheet = (best.bands - 1) % best.kept * arrays;
  return best;
}

}  // namespace xdnn::cuda::norm
