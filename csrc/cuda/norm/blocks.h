// What the blocks of the norms' kernels share: the device's size, their launch, and their sums
// down columns.
#pragma once

#include <algorithm>

#include "common/problems/problem.h"
#include "cuda/norm/vectors.h"
#include "gpu/norm/output.h"

namespace xdnn::cuda::norm {

// A workspace is sized without a device at hand, so no kernel uses more multiprocessors than this.
inline constexpr Index kMostMultiprocessors = 192;

struct Device {
  Index multiprocessors, sheets;  // The latter are what one block may have.

  static Device current() {
    int device, count, bytes;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
    check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    return {smaller(count, kMostMultiprocessors), bytes / kSheetBytes};
  }
};

// Blocks that run `together` may wait for each other. There must be a multiprocessor for each.
template <class Kernel>
void launch_blocks(const Kernel& kernel, const Device& device, Index blocks, Index sheets,
                   bool together, Stream& stream) {
  // Always the same limit, so that concurrent launches cannot lower it for each other.
  check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             int(device.sheets * kSheetBytes)));
  cudaLaunchAttribute cooperation = {.id = cudaLaunchAttributeCooperative};
  cooperation.val.cooperative = 1;
  const cudaLaunchConfig_t config = {unsigned(blocks), kBlockThreads, size_t(sheets * kSheetBytes),
                                     stream.native(),  &cooperation,  together};
  check(cudaLaunchKernelEx(&config, entry<Kernel>, kernel));
}

// What a backward pass adds to dx, or an absent array.
inline Array addend_of(const Problem& problem) {
  return adds_whole_array(problem) ? problem.steps[0].operands[0] : Array{};
}

// Whether those of the arrays that are present have this type, and start on a vector.
inline bool are_vectors_of(DType type, std::initializer_list<const Array*> arrays) {
  return std::ranges::all_of(arrays, [&](const Array* array) {
    return !array->data || (array->type == type && is_aligned(array->data, sizeof(uint4)));
  });
}

// Whether x has values, and a kernel leaves nothing for an epilogue to do.
inline bool is_plain(const auto& problem) {
  const Array addend = addend_of(problem);
  return (problem.steps.empty() || (problem.backward && addend.data)) &&
         are_vectors_of(problem.x.type, {&addend}) && !problem.accumulator.data &&
         problem.x.elements() > 0;
}

// Two sums for each column of a vector, as the pieces in which they travel.
template <int kColumns>
struct SumPairs {
  static constexpr int kPieces = kColumns / 2;
  float4 pieces[kPieces] = {};

  XDNN_DEVICE float& first(int i) { return i % 2 ? pieces[i / 2].z : pieces[i / 2].x; }
  XDNN_DEVICE float& second(int i) { return i % 2 ? pieces[i / 2].w : pieces[i / 2].y; }

  XDNN_DEVICE void add(int piece, float4 terms) {
    float4& sums = pieces[piece];
    sums.x += terms.x, sums.y += terms.y, sums.z += terms.z, sums.w += terms.w;
  }

  XDNN_DEVICE void add(const SumPairs& terms) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) add(i, terms.pieces[i]);
  }
};

// The first sheets of shared memory, which `sum_down` overwrites.
inline constexpr int kScratchSheets = 4;

// A block's threads form rows of `lanes`. This adds up the first `rows` of them in a fixed tree,
// and leaves the totals in row 0. The whole block must call it.
template <int kColumns>
XDNN_DEVICE void sum_down(Item item, SumPairs<kColumns>& sums, int row, int rows, int lanes) {
  constexpr int kPieces = SumPairs<kColumns>::kPieces, kBranches = 4;
  float4* const own = item.local<float4>() + item.thread();
  item.barrier();
#pragma unroll 1
  for (int kept; rows > 1; rows = kept) {
    kept = (rows + kBranches - 1) / kBranches;
    if (row >= kept && row < rows) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) own[i * kBlockThreads] = sums.pieces[i];
    }
    item.barrier();
#pragma unroll
    for (int branch = 1; branch < kBranches; ++branch) {
      if (row >= kept || row + branch * kept >= rows) break;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) sums.add(i, own[i * kBlockThreads + branch * kept * lanes]);
    }
  }
}

}  // namespace xdnn::cuda::norm
