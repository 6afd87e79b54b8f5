#include "cpu/attention/gradient_tiles.h"

#include <algorithm>

namespace xdnn::cpu::attention {

GradientTiles::GradientTiles(const Plan& plan, const Matrices& doutput)
    : plan_(plan),
      doutput_(doutput),
      products_(plan, arena_),
      strip_rows_(plan.tuning->strip_rows),
      scores_(plan, products_, arena_, strip_rows_) {
  const Index rows = plan.block_members * plan.block_queries;
  const Index depth = plan.depth, value_depth = plan.value_depth;
  keys_ = arena_.take(products_.words(plan.chunk_keys), depth);
  transposed_keys_ = arena_.take(products_.words(depth), plan.chunk_keys);
  transposed_values_ = arena_.take(products_.words(value_depth), plan.chunk_keys);
  dkey_ = arena_.take(depth, plan.chunk_keys);
  dvalue_ = arena_.take(value_depth, plan.chunk_keys);
  queries_ = arena_.take(rows, products_.words(depth));
  doutputs_ = arena_.take(rows, products_.words(value_depth));
  transposed_queries_ = arena_.take(depth, products_.words(rows));
  transposed_doutputs_ = arena_.take(value_depth, products_.words(rows));
  for (Rows* buffer : {&tile_, &dweights_})
    *buffer = arena_.take(products_.in_bf16() ? strip_rows_ : rows, plan.tile_keys);
  if (products_.in_bf16()) {
    for (Rows* pairs : {&weight_pairs_, &dscore_pairs_})
      *pairs = arena_.take(products_.words(rows), plan.tile_keys);
    dscores_ = arena_.take(rows, plan.tile_keys / 2);
  }
  if (plan.problem.dbias.data) dbias_ = arena_.take(rows, plan.chunk_keys);
  cell_ = arena_.take(kCellKeys, larger(depth, value_depth));
}

void GradientTiles::begin_chunk(Index head, Interval chunk) {
  head_ = head, chunk_ = chunk, is_packed_ = false;
  clear(dkey_, plan_.depth, round_up(chunk.size(), kCellKeys));
  clear(dvalue_, plan_.value_depth, round_up(chunk.size(), kCellKeys));
}

void GradientTiles::pack_chunk() {
  if (std::exchange(is_packed_, true)) return;
  products_.pack(keys_, transposed_keys_, plan_.key.at(head_, 0, chunk_.first), chunk_.size(),
                 plan_.depth);
  products_.pack({}, transposed_values_, plan_.value.at(head_, 0, chunk_.first), chunk_.size(),
                 plan_.value_depth);
}

void GradientTiles::read_statistics(const QueryBlock& block) {
  const Index first = block.queries.first, count = block.queries.size();
  block.for_members([&](Index member, Index row) {
    const Rows statistics = plan_.statistics.rows_at(block.head, member, first);
    for (Index i = 0; i < count; ++i) {
      float pair[2];
      std::memcpy(pair, statistics[i], sizeof pair);
      largest_[row + i] = pair[0], inverse_total_[row + i] = 1 / pair[1];
    }
    plan_.kernels.multiply_rows(delta_ + row, doutput_.at(block.head, member, first),
                                plan_.output.at(block.head, member, first),
                                plan_.remainder.at(block.head, member, first), inverse_total_ + row,
                                count, plan_.value_depth);
  });
}

float GradientTiles::floor_of(const QueryBlock& block) {
  read_statistics(block);
  float floor = INFINITY;
  for (Index row = 0; row < block.rows(); ++row) {
    if (!std::isfinite(largest_[row] + inverse_total_[row] + delta_[row])) return -INFINITY;
    floor = std::min(floor, largest_[row]);
  }
  return floor;
}

void GradientTiles::begin_block(const QueryBlock& block) {
  const Index rows = block.rows(), depth = plan_.depth, value_depth = plan_.value_depth;
  pack_chunk();
  copy_block(products_, queries_, plan_.query, block, depth);
  products_.transpose(transposed_queries_, queries_, rows, depth);
  copy_block(products_, doutputs_, doutput_, block, value_depth);
  products_.transpose(transposed_doutputs_, doutputs_, rows, value_depth);
  read_statistics(block);
}

void GradientTiles::add(const QueryBlock& block, const Coverage& coverage, Interval keys,
                        Rows dquery, bool accumulate) {
  const Index rows = block.rows(), column = keys.first - chunk_.first, count = keys.size();
  const bool in_bf16 = products_.in_bf16();
  differentiate(block, coverage, keys);
  products_.multiply(dquery, in_bf16 ? dscores_ : dweights_,
                     moved(keys_, products_.word_of(column)), rows, plan_.depth, count, accumulate);
  products_.multiply(moved(dkey_, 0, column), transposed_queries_,
                     in_bf16 ? dscore_pairs_ : dweights_, plan_.depth, count, rows, true);
  products_.multiply(moved(dvalue_, 0, column), transposed_doutputs_,
                     in_bf16 ? weight_pairs_ : tile_, plan_.value_depth, count, rows, true);
}

void GradientTiles::differentiate(const QueryBlock& block, const Coverage& coverage,
                                  Interval keys) {
  const Index column = keys.first - chunk_.first;
  for (Index row = 0; row < block.rows(); row += strip_rows_) {
    const Index rows = smaller(strip_rows_, block.rows() - row);
    const Index place = products_.in_bf16() ? 0 : row;
    const Rows scores = moved(tile_, place), dweights = moved(dweights_, place);
    if (plan_.has_few_queries) {
      products_.multiply_in_place(scores, moved(queries_, row),
                                  plan_.key.at(head_, 0, keys.first).transposed(), rows,
                                  keys.size(), plan_.depth, false);
    } else {
      products_.multiply_in_segments(scores, moved(queries_, row),
                                     moved(transposed_keys_, 0, column), rows, keys.size(),
                                     plan_.depth, false);
    }
    products_.multiply(dweights, moved(doutputs_, row), moved(transposed_values_, 0, column), rows,
                       keys.size(), plan_.value_depth, false);
    plan_.kernels.differentiate(
        scores_.adjust(scores, block, {row, row + rows}, coverage, keys),
        {.dweights = dweights,
         .allowed = scores_.allowed(),
         .largest = largest_ + row,
         .inverse_total = inverse_total_ + row,
         .delta = delta_ + row,
         .weight_pairs = moved(weight_pairs_, row / 2),
         .dscores = moved(dscores_, row),
         .dscore_pairs = moved(dscore_pairs_, row / 2),
         .padded_rows = row + rows < block.rows() ? rows : products_.padded(block.rows()) - row,
         .dbias = moved(dbias_, row, column),
         .bias_after_mask = plan_.problem.bias_after_mask});
  }
}

void GradientTiles::store_transposed(Rows to, DType type, Rows sums, Index depth, float factor) {
  for (Index first = 0; first < chunk_.size(); first += kCellKeys) {
    const Index count = smaller(kCellKeys, chunk_.size() - first);
    plan_.routines.transpose(cell_, sums.data + 4 * first, sums.stride, depth, round_up(count, 4),
                             4);
    plan_.kernels.store_rows({.to = moved(to, first),
                              .type = type,
                              .from = cell_,
                              .rows = count,
                              .columns = depth,
                              .factor = factor});
  }
}

void GradientTiles::store_chunk(Rows dkey, DType key_type, Rows dvalue, DType value_type) {
  store_transposed(dkey, key_type, dkey_, plan_.depth, plan_.problem.scale);
  store_transposed(dvalue, value_type, dvalue_, plan_.value_depth, 1);
}

}  // namespace xdnn::cpu::attention
