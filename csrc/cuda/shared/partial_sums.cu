#include "cuda/shared/partial_sums.h"

#include "cuda/shared/tiling.h"

namespace xdnn::cuda {
namespace {

// The workspace is sized without a device at hand, for a GPU with this many multiprocessors.
constexpr Index kMostMultiprocessors = 160;

Index device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

struct AddParts {
  static constexpr int kThreads = 512, kBatch = 8;
  const float* parts;
  Byte* result;
  Index count, size;
  DType type;
  // The elements that a block adds up. Each team of that many threads takes different parts.
  int lanes;

  XDNN_DEVICE void operator()(Item item) const {
    const int lane = item.thread() % lanes, team = item.thread() / lanes, teams = kThreads / lanes;
    const Index element = item.group() * lanes + lane;
    float sum = 0;
    // Each load has its own condition, so that even a short batch waits for memory only once.
    for (Index first = team; first < count && element < size; first += kBatch * teams) {
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Index part = first + i * teams;
        values[i] = part < count ? __ldg(parts + part * size + element) : 0;
      }
#pragma unroll
      for (const float value : values) sum += value;
    }
    float* const sums = item.local<float>();
    sums[item.thread()] = sum;
    item.barrier();
    if (team > 0 || element >= size) return;
#pragma unroll 8
    for (int other = 1; other < teams; ++other) sum += sums[other * lanes + lane];
    store(result, type, element, sum);
  }
};

}  // namespace

PartialSums::PartialSums(const Convolution& problem, Stream& stream, Index tiles, Index blocks,
                         int resident, Index local_bytes, Index parts)
    : problem_(problem), stream_(stream) {
  const auto shares = [&](Index slots) {
    return ceil_div(tiles, ceil_div(tiles, larger(slots / blocks, 1)));
  };
  const Index most = shares(kMostMultiprocessors * resident);
  data_ = stream.workspace<float>(most * parts * problem.result.elements());
  shares_ = int(most);
  if (!stream.is_dry()) {
    const Index fitting =
        device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / (local_bytes + 1024);
    shares_ = int(smaller(most, shares(device_attribute(cudaDevAttrMultiProcessorCount) *
                                       smaller(resident, fitting))));
  }
  parts_ = shares_ * parts;
}

void PartialSums::add_up() const {
  const Array& result = problem_.result;
  int lanes = AddParts::kThreads;
  // Fewer than 16 lanes waste memory transactions, which only a small gradient can afford.
  const Index fewest = result.elements() >= 1024 ? 16 : 2;
  while (lanes > fewest && AddParts::kThreads / lanes * AddParts::kBatch < parts_) lanes /= 2;
  stream_.launch(AddParts{data_, result.data, parts_, result.elements(), result.type, lanes},
                 ceil_div(result.elements(), lanes), AddParts::kThreads * sizeof(float));
}

}  // namespace xdnn::cuda
