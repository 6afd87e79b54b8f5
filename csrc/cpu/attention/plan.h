// How a call of attention is cut up, and where its arrays have each piece.
//
// A *head* is one matrix of keys and values. The matrices of queries that share it are the
// *members* of its group. Queries are cut into *blocks*, and keys into *chunks*. A chunk is packed
// once for many blocks, and the scores exist for only one *tile* of it at a time. Shapes alone
// decide every cut that changes the order of additions.
#pragma once

#include "common/problems/attention.h"
#include "cpu/isa/isa.h"
#include "cpu/runtime/index_map.h"
#include "cpu/runtime/threads.h"

namespace xdnn::cpu::attention {

// Some queries of one member, or all queries of several. Its rows go through one member after the
// other.
struct QueryBlock {
  Index head;
  Index index;  // Among the blocks of its head.
  Interval members, queries;

  Index rows() const { return members.size() * queries.size(); }

  // Calls `body(member, row)` with each member's first row.
  template <class Body>
  void for_members(Body body) const {
    for (Index i = 0; i < members.size(); ++i) body(members.first + i, i * queries.size());
  }
};

// An array as a matrix for each member of each head. It broadcasts along its axes of size 1.
struct Matrices {
  Byte* data = nullptr;
  DType type = DType::kF32;
  IndexMap by_head, by_member;
  Index row_stride = 0, column_stride = 0;

  explicit operator bool() const { return data; }

  // In elements.
  Index offset(Index head, Index member, Index row = 0, Index column = 0) const {
    return by_head(head) + by_member(member) + row * row_stride + column * column_stride;
  }

  Matrix at(Index head, Index member, Index row = 0, Index column = 0) const {
    const Byte* first = data ? data + offset(head, member, row, column) * size_of(type) : nullptr;
    return {first, type, row_stride, column_stride};
  }

  Rows rows_at(Index head, Index member, Index row = 0, Index column = 0) const {
    return {const_cast<Byte*>(at(head, member, row, column).data), row_stride * size_of(type)};
  }
};

struct Plan {
  Plan(const Attention& problem, const Isa& isa, const Threads& all_threads);

  // For an array with a length and a depth.
  Matrices by_length(const Array& array) const;
  // For an array whose first axes are the batch axes.
  Matrices by_batch(const Array& array) const;

  // The blocks of a head begin with its last queries, which see the most keys under a causal mask.
  Index blocks() const { return query_ranges * member_ranges; }
  QueryBlock block(Index head, Index index) const;

  Interval chunk(Index index) const {
    return {index * chunk_keys, smaller((index + 1) * chunk_keys, keys)};
  }

  const Attention& problem;
  const Routines& routines;
  const AttentionKernels& kernels;
  const Index queries, keys, depth, value_depth;
  // The sizes of the batch axes, of which each counts either for the heads or for the members.
  Dimensions head_shape, member_shape;
  Index heads = 1, group = 1;
  Threads threads;

  // A head has so few queries that packing its keys would not pay. Both passes then compute the
  // scores from the keys in place.
  bool has_few_queries;
  const Microkernel* microkernel;
  const AttentionTuning* tuning;

  Index block_queries, block_members, query_ranges, member_ranges;
  Index chunk_keys, chunks, tile_keys;
  // With too few heads for all threads, the forward pass cuts a head's chunks into parts, and the
  // backward pass its blocks. Each part has sums of its own, which are combined in order.
  Index parts = 1;
  // Whether the backward pass gives each chunk to a task of its own, to even out the loads.
  bool splits_heads = false;

  Matrices query, key, value, bias, mask, keep, query_lengths, key_lengths;
  Matrices output, statistics, remainder;

 private:
  void choose_kernel(const Isa& isa);
  void cut_queries(Index most_rows);
  void cut_forward();
  void cut_backward();
};

}  // namespace xdnn::cpu::attention
