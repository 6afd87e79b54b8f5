// Matmuls by weights in 4 bits or in groups. A few rows of x meet the weights as those are read.
// More rows repay writing the weights as floats once, for the fastest matmul that the device has.
#include "gpu/device/team.h"
#include "gpu/layers.h"
#include "gpu/quantized/weights.h"

namespace xdnn::gpu {
namespace {

constexpr int kBlockRows = 4, kMaxRowsInPlace = 2 * kBlockRows;

struct Dequantize {
  static constexpr int kThreads = 128;
  Weights weights;
  Divisor64 quads, rows;
  Index threads;
  FloatArray target;

  XDNN_DEVICE void operator()(Item item) const {
    Index index = item.group() * kThreads + item.thread();
    if (index >= threads) return;
    const Index column = 4 * quads.take(index), start = index * weights.columns + column;
    const Index row = rows.take(index);
    const int count = int(smaller(weights.columns - column, 4));
    target.store(start, weights.at(weights.matrices.at(index), row, column, count), count);
  }
};

// What the two kernels for a few rows share. Each takes a block of x's rows at a time.
struct FewRows {
  Weights weights;
  FloatArray x;
  Index rows;  // For each matrix.
  Divisor64 blocks;
  float* sums;

  struct Block {
    Weights::Matrices::Offsets matrix;
    Index first_row;  // Among all of x's.
    int count;
  };

  XDNN_DEVICE Block locate(Index index) const {
    const Index row = blocks.take(index) * kBlockRows;
    return {weights.matrices.at(index), index * rows + row, int(smaller(rows - row, kBlockRows))};
  }
};

// For weights stored as [K, N]. A work-item sums one part of K for four columns.
struct DownColumns : FewRows {
  static constexpr int kThreads = 128;
  Divisor64 quads, parts;
  Index part_depth, elements, threads;

  XDNN_DEVICE void operator()(Item item) const {
    Index index = item.group() * kThreads + item.thread();
    if (index >= threads) return;
    const Index column = 4 * quads.take(index), part = parts.take(index);
    const int count = int(smaller(weights.columns - column, 4));
    const Block block = locate(index);
    const Index end = smaller((part + 1) * part_depth, weights.rows);
    Float4 totals[kBlockRows] = {};
#pragma unroll 1
    for (Index k = part * part_depth; k < end; ++k) {
      const Float4 w = weights.at(block.matrix, k, column, count);
#pragma unroll
      for (int row = 0; row < kBlockRows; ++row) {
        const float v = row < block.count ? x.load((block.first_row + row) * weights.rows + k) : 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[row][i] += v * w[i];
      }
    }
    float* target = global(sums) + part * elements + block.first_row * weights.columns + column;
#pragma unroll
    for (int i = 0; i < 4 * kBlockRows; ++i) {
      if (i / 4 < block.count && i % 4 < count)
        target[i / 4 * weights.columns + i % 4] = totals[i / 4][i % 4];
    }
  }
};

// For weights stored as [N, K]. A team sums one of their rows.
struct AlongRows : FewRows {
  Divisor64 features;

  template <class Team>
  XDNN_DEVICE void operator()(Team team) const {
    Index index = team.number();
    const Index feature = features.take(index);
    const Block block = locate(index);
    LongSum totals[kBlockRows];
    team.for_quads(weights.columns, [&](Index k, int count) {
      const Float4 w = weights.at(block.matrix, feature, k, count);
#pragma unroll
      for (int row = 0; row < kBlockRows; ++row) {
        if (row >= block.count) continue;
        const Float4 v = x.load((block.first_row + row) * weights.columns + k, count);
        totals[row].add(total_of({v[0] * w[0], v[1] * w[1], v[2] * w[2], v[3] * w[3]}));
      }
    });
#pragma unroll
    for (int row = 0; row < kBlockRows; ++row) {
      const float total = team.sum(totals[row]);
      if (row < block.count && team.member() == 0)
        global(sums)[(block.first_row + row) * weights.rows + feature] = total;
    }
  }
};

// The batch axes on which any array of the weights varies, with 1 for the others.
Dimensions own_batch(const DequantizingMatmul& problem) {
  Dimensions sizes(problem.batch_axes, 1);
  for (const Array* array : {&problem.values, &problem.scale, &problem.zero_point}) {
    for (int i = 0; array->data && i < problem.batch_axes; ++i)
      sizes[i] = larger(sizes[i], array->shape[i]);
  }
  return sizes;
}

}  // namespace

bool reads_weights_in_place(const DequantizingMatmul& problem) {
  Index rows = problem.result.elements() / problem.columns();
  for (const Index size : own_batch(problem)) rows /= size;
  return rows <= kMaxRowsInPlace || problem.depth() == 0;
}

void run(const DequantizingMatmul& problem, Stream& stream) {
  const Weights weights(problem, problem.result.shape, stream);
  const Index depth = problem.depth(), columns = problem.columns();
  const Index elements = problem.result.elements(), quads = ceil_div(columns, 4);
  const Index rows = problem.result.elements(problem.batch_axes) / columns;
  const Index blocks = ceil_div(rows, kBlockRows), all_blocks = weights.matrices.count() * blocks;
  const Index parts = problem.transposed ? 1 : std::clamp<Index>(depth / 64, 1, 64);
  float* sums = stream.workspace<float>(parts * elements);
  const FewRows task = {weights, {problem.x, depth}, rows, Divisor64(blocks), sums};
  if (problem.transposed) {
    launch_teams(AlongRows{task, Divisor64(columns)}, all_blocks * columns, depth, stream);
  } else {
    const Index threads = all_blocks * parts * quads;
    stream.launch(DownColumns{task, Divisor64(quads), Divisor64(parts), ceil_div(depth, parts),
                              elements, threads},
                  ceil_div(threads, DownColumns::kThreads));
  }
  finish(prepare_epilogue(problem, stream), sums, elements, stream, parts);
}

Matmul dequantize(const DequantizingMatmul& problem, Stream& stream) {
  Matmul product;
  static_cast<Problem&>(product) = problem;
  static_cast<Array&>(product.lhs) = problem.x;

  // The matrices have only the batch axes that they do not share.
  constexpr int kAbsent = MatmulAxis::kAbsent;
  const Dimensions batch = own_batch(problem);
  Array& matrices = product.rhs;
  const int last = problem.x.rank() - 1;
  for (int axis = 0; axis < last; ++axis) {
    const bool is_own = axis < problem.batch_axes && batch[axis] > 1;
    product.axes.push_back({problem.x.shape[axis], axis, is_own ? matrices.rank() : kAbsent, axis});
    if (is_own) matrices.shape.push_back(batch[axis]);
  }
  product.axes.push_back({problem.columns(), kAbsent, matrices.rank() + !problem.transposed, last});
  product.axes.push_back({problem.depth(), last, matrices.rank() + problem.transposed, kAbsent});

  const Weights weights(problem, batch, stream);
  matrices.shape.append({weights.rows, weights.columns});
  matrices.data = stream.workspace<Byte>(matrices.bytes());
  const Index quads = ceil_div(weights.columns, 4);
  const Index threads = weights.matrices.count() * weights.rows * quads;
  stream.launch(
      Dequantize{
          weights, Divisor64(quads), Divisor64(weights.rows), threads, {matrices, weights.columns}},
      ceil_div(threads, Dequantize::kThreads));
  return product;
}

}  // namespace xdnn::gpu
