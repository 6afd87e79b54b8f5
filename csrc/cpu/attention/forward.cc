// The forward pass. A task takes a *span* of a head's blocks through the chunks, and keeps a
// running softmax for each row. No row's arithmetic depends on how long the spans are.
#include <algorithm>

#include "cpu/attention/passes.h"
#include "cpu/attention/scores.h"

namespace xdnn::cpu::attention {
namespace {

// What each part leaves for each row: its sums, and then its largest score and its total.
class PartialRows {
 public:
  explicit PartialRows(const Plan& plan)
      : plan_(plan), width_(plan.value_depth + 2), rows_(plan.block_members * plan.block_queries) {
    if (plan.parts == 1) return;
    const Index count = plan.heads * plan.blocks() * plan.parts * rows_ * width_;
    values_ = reinterpret_cast<float*>(memory_.reserve(4 * count));
  }

  float* at(const QueryBlock& block, Index part, Index row) const {
    const Index index = (block.head * plan_.blocks() + block.index) * plan_.parts + part;
    return values_ + (index * rows_ + row) * width_;
  }

 private:
  const Plan& plan_;
  const Index width_, rows_;
  Scratch memory_;
  float* values_ = nullptr;
};

class Worker {
 public:
  Worker(const Plan& plan, const Sparsity& sparsity, Index span_blocks)
      : plan_(plan),
        sparsity_(sparsity),
        products_(plan, arena_),
        block_rows_(round_up(plan.block_members * plan.block_queries, 16)),
        scores_(plan, products_, arena_, block_rows_),
        slots_(span_blocks),
        largest_(span_blocks * block_rows_),
        total_(largest_.size()) {
    queries_ = arena_.take(span_blocks * block_rows_, products_.words(plan.depth));
    sums_ = arena_.take(span_blocks * block_rows_, plan.value_depth);
    tile_ = arena_.take(block_rows_, plan.tile_keys);
    if (products_.in_bf16()) weights_ = arena_.take(block_rows_, plan.tile_keys / 2);
    if (plan.has_few_queries) return;
    keys_ = arena_.take(products_.words(plan.depth), plan.chunk_keys);
    values_ = arena_.take(products_.words(plan.chunk_keys), plan.value_depth);
  }

  void begin(Index head, Interval blocks) {
    head_ = head, packed_chunk_ = -1;
    slots_.resize(blocks.size());
    for (Index i = 0; i < blocks.size(); ++i)
      slots_[i] = {plan_.block(head, blocks.first + i), i * block_rows_};
    std::ranges::fill(largest_, -INFINITY);
    std::ranges::fill(total_, 0.f);
    products_.cancel_prefetches();
  }

  // `next_head` is likely to be this worker's next.
  void add_live_keys(Interval chunks, Index next_head) {
    for (Index chunk = chunks.first; chunk < chunks.end; ++chunk) {
      bool has_looked_ahead = false;
      for (Slot& slot : slots_) {
        const Coverage coverage = sparsity_.cover(slot.block, chunk);
        slot.has_faint |= coverage.has_faint();
        if (coverage.live.size() == 0) {
          // The parts share this work, which `finish` would do alone.
          if (plan_.parts > 1) sparsity_.value_magnitude(head_, chunk);
          continue;
        }
        if (!plan_.has_few_queries) {
          if (&slot != &slots_.back() && !(&slot)[1].has_queries)
            prefetch_block(products_, plan_.query, (&slot)[1].block, plan_.depth);
          if (!std::exchange(has_looked_ahead, true)) {
            if (chunk + 1 < chunks.end)
              prefetch_chunk(products_, plan_, head_, chunk + 1);
            else if (next_head < plan_.heads)
              prefetch_chunk(products_, plan_, next_head, 0);
          }
        }
        add_keys(slot, coverage, coverage.live);
      }
    }
  }

  void save(const PartialRows& partial, Index part) {
    const Slot& slot = slots_[0];
    if (!slot.has_sums) clear(sums_, slot.block.rows(), plan_.value_depth);
    for (Index row = 0; row < slot.block.rows(); ++row) {
      float* end = std::copy_n(sums_of(row), plan_.value_depth, partial.at(slot.block, part, row));
      end[0] = largest_[row], end[1] = total_[row];
    }
  }

  void merge(const PartialRows& partial) {
    Slot& slot = slots_[0];
    const Index depth = plan_.value_depth;
    slot.has_sums = slot.has_faint = true;
    clear(sums_, slot.block.rows(), round_up(depth, kMaxVectorBytes / 4));
    for (Index row = 0; row < slot.block.rows(); ++row) {
      float &largest = largest_[row], *sums = sums_of(row);
      for (Index part = 0; part < plan_.parts; ++part)
        largest = std::max(largest, partial.at(slot.block, part, row)[depth]);
      for (Index part = 0; part < plan_.parts; ++part) {
        const float* from = partial.at(slot.block, part, row);
        const float factor = from[depth] == largest ? 1 : std::exp(from[depth] - largest);
        for (Index i = 0; i < depth; ++i) sums[i] += from[i] * factor;
        total_[row] += from[depth + 1] * factor;
      }
    }
  }

  // Adds the faint keys that turn out to count, and writes the results.
  void finish() {
    for (Slot& slot : slots_) {
      const auto rows = largest_.begin() + slot.row;
      slot.floor = *std::min_element(rows, rows + slot.block.rows());
    }
    for (Index chunk = plan_.chunks; chunk-- > 0;) {
      for (Slot& slot : slots_) {
        if (!slot.has_faint) continue;
        const Coverage coverage = sparsity_.cover(slot.block, chunk);
        if (!coverage.has_faint() || sparsity_.is_negligible(slot.block, coverage, slot.floor))
          continue;
        add_keys(slot, coverage, {coverage.chunk.first, coverage.live.first});
        add_keys(slot, coverage, {coverage.live.end, coverage.chunk.end});
      }
    }
    for (const Slot& slot : slots_) store(slot);
  }

 private:
  struct Slot {
    QueryBlock block;
    Index row;  // Its first in the buffers.
    bool has_queries = false, has_sums = false, has_faint = false;
    float floor = 0;
  };

  float* sums_of(Index row) const { return reinterpret_cast<float*>(sums_[row]); }

  void add_keys(Slot& slot, const Coverage& coverage, Interval keys) {
    if (keys.size() == 0) return;
    const Index rows = slot.block.rows(), depth = plan_.depth, value_depth = plan_.value_depth;
    const Rows queries = moved(queries_, slot.row), sums = moved(sums_, slot.row);
    const Rows weights = products_.in_bf16() ? weights_ : tile_;
    if (!std::exchange(slot.has_queries, true))
      copy_block(products_, queries, plan_.query, slot.block, depth);
    if (!plan_.has_few_queries) pack(coverage.chunk);
    for_tiles(plan_, coverage.chunk, keys, [&](Interval tile) {
      const Index column = tile.first - coverage.chunk.first, count = tile.size();
      const bool has_sums = std::exchange(slot.has_sums, true);
      if (plan_.has_few_queries) {
        products_.multiply_in_place(tile_, queries, plan_.key.at(head_, 0, tile.first).transposed(),
                                    rows, count, depth, false);
      } else {
        products_.multiply_in_segments(tile_, queries, moved(keys_, 0, column), rows, count, depth,
                                       false);
      }
      plan_.kernels.weigh(
          scores_.adjust(tile_, slot.block, {0, rows}, coverage, tile),
          {&largest_[slot.row], &total_[slot.row], sums, has_sums ? value_depth : 0}, weights);
      if (plan_.has_few_queries) {
        products_.multiply_in_place(sums, weights, plan_.value.at(head_, 0, tile.first), rows,
                                    value_depth, count, has_sums);
      } else {
        products_.multiply_in_segments(sums, weights, moved(values_, products_.word_of(column)),
                                       rows, value_depth, count, has_sums);
      }
    });
  }

  void pack(Interval chunk) {
    if (std::exchange(packed_chunk_, chunk.first) == chunk.first) return;
    products_.pack({}, keys_, plan_.key.at(head_, 0, chunk.first), chunk.size(), plan_.depth);
    products_.pack(values_, {}, plan_.value.at(head_, 0, chunk.first), chunk.size(),
                   plan_.value_depth);
  }

  void store(const Slot& slot) {
    const Interval queries = slot.block.queries;
    slot.block.for_members([&](Index member, Index member_row) {
      const Index first = slot.row + member_row;
      const Rows statistics = plan_.statistics.rows_at(head_, member, queries.first);
      float factors[kMaxTileQueries];
      for (Index i = 0; i < queries.size(); ++i) {
        const float pair[] = {largest_[first + i], total_[first + i]};
        std::memcpy(statistics[i], pair, sizeof pair);
        factors[i] = 1 / pair[1];
      }
      plan_.kernels.store_rows({.to = plan_.output.rows_at(head_, member, queries.first),
                                .type = plan_.output.type,
                                .remainders = plan_.remainder.rows_at(head_, member, queries.first),
                                .from = moved(sums_, first),
                                .rows = queries.size(),
                                .columns = plan_.value_depth,
                                .row_factors = factors});
    });
  }

  const Plan& plan_;
  const Sparsity& sparsity_;
  Arena arena_;
  Products products_;
  const Index block_rows_;
  Scores scores_;
  std::vector<Slot> slots_;
  std::vector<float> largest_, total_;
  Rows queries_ = {}, sums_ = {}, keys_ = {}, values_ = {}, tile_ = {}, weights_ = {};
  Index head_ = 0, packed_chunk_ = -1;
};

void run_in_parts(const Plan& plan, const Sparsity& sparsity) {
  const PartialRows partial(plan);
  const auto for_blocks = [&](Index parts, auto body) {
    run_tasks(plan.threads, plan.heads * plan.blocks() * parts, [&](TaskQueue& queue) {
      Worker worker(plan, sparsity, 1);
      while (const auto task = queue.next()) {
        // Neighbouring heads tend to share pages and cache lines.
        Digits digits(*task);
        const Index head = digits.take(plan.heads), block = digits.take(plan.blocks());
        worker.begin(head, {block, block + 1});
        body(worker, digits.rest());
      }
    });
  };
  for_blocks(plan.parts, [&](Worker& worker, Index part) {
    worker.add_live_keys(share({0, plan.chunks}, part, plan.parts), plan.heads);
    worker.save(partial, part);
  });
  for_blocks(1, [&](Worker& worker, Index) {
    worker.merge(partial);
    worker.finish();
  });
}

}  // namespace

void run_forward(const Plan& plan) {
  const Sparsity sparsity(plan);
  if (plan.parts > 1) return run_in_parts(plan, sparsity);
  const Index most_blocks = plan.tuning->span_rows / (plan.block_members * plan.block_queries);
  const Index for_all_threads = plan.blocks() / ceil_div(plan.threads.wanted_tasks(), plan.heads);
  const Index span = even_piece(plan.blocks(), smaller(most_blocks, for_all_threads));
  run_tasks(plan.threads, plan.heads * ceil_div(plan.blocks(), span), [&](TaskQueue& queue) {
    Worker worker(plan, sparsity, span);
    while (const auto task = queue.next()) {
      Digits digits(*task);
      const Interval blocks = take_block(digits, plan.blocks(), span);
      worker.begin(digits.rest(), blocks);
      worker.add_live_keys({0, plan.chunks}, digits.rest() + (blocks.end == plan.blocks()));
      worker.finish();
    }
  });
}

}  // namespace xdnn::cpu::attention
