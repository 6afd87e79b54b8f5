// Direct convolution and its data gradient. The rows of A are output pixels, K is taps times
// channels, and B is the weights. Each thread packs them for itself, and keeps them for its next
// tasks if it can.
#include <cstring>
#include <stdexcept>

#include "cpu/convolution/convolution_plan.h"
#include "cpu/convolution/lane_exchange.h"
#include "cpu/convolution/pointwise.h"
#include "cpu/convolution/regions.h"
#include "cpu/convolution/sliding/operations.h"
#include "cpu/convolution/weight_gradient.h"
#include "cpu/convolution/winograd/operations.h"
#include "cpu/operations.h"

namespace xdnn::cpu {
namespace {

struct WeightBlock {
  Index phase = -1, group = -1, column = 0, columns = 0;
};

class Worker {
 public:
  Worker(const ConvolutionPlan& plan, const PackedWeights& given, const Images& images,
         const SplitOutput& output, const Threads& threads)
      : takes_several_blocks_(
            takes_several_blocks(threads.count, plan.teams, plan.weight_blocks())),
        plan_(plan),
        kernel_(plan.kernel),
        given_(given),
        images_(images),
        output_(output),
        window_(*plan.isa.routines, images),
        packer_(*plan.isa.routines),
        multiplier_(plan.kernel, given && is_warm(plan.problem, plan.tuning)) {}

  void run(Index weight_set, Index bundle, const Box& box, Index slice) {
    const Index first = bundle * plan_.bundle,
                end = smaller(first + plan_.bundle, plan_.weight_blocks());
    const Index weight_bytes = given_ ? 0 : plan_.weight_block_bytes();
    const Index slot_bytes = weight_bytes + multiplier_.column_sum_bytes(plan_.block_columns);
    Byte* slot = weights_.reserve(plan_.bundle * slot_bytes);
    is_repeat_ = std::exchange(packed_, {weight_set, bundle}) == std::pair(weight_set, bundle);
    const bool packed = is_repeat_ && !plan_.chunked();
    if (std::exchange(box_, box) != box) previous_ = {};
    for (Index index = first; index < end; ++index, slot += slot_bytes) {
      Digits digits(index);
      WeightBlock weight_block;
      weight_block.column = digits.take(plan_.column_blocks()) * plan_.block_columns;
      weight_block.columns = smaller(plan_.columns - weight_block.column, plan_.block_columns);
      weight_block.group = digits.take(plan_.groups);
      weight_block.phase = digits.rest();
      prepare_rows(weight_block, std::exchange(previous_, weight_block), box);
      runs_ = regions_.slice(slice, plan_.slices, kernel_.rows / kernel_.row_run);
      if (runs_.size() == 0 && packed) continue;
      for (Index part = 0; part < plan_.parts; ++part)
        multiply(weight_block, part, weight_set, slot, slot + weight_bytes, packed);
    }
  }

 private:
  const Index* result_rows(Index part) {
    if (part == 0) return regions_.result_rows.data();
    part_rows_ = regions_.result_rows;
    for (Index& row : part_rows_) row += row == kNoRow ? 0 : output_.first_row(part);
    return part_rows_.data();
  }

  void prepare_rows(const WeightBlock& weight_block, const WeightBlock& previous,
                    const Box& whole_box) {
    const bool moved = weight_block.phase != previous.phase || plan_.depthwise;
    // Where the kernel equals the stride, all phases read the same window.
    bool filled = previous.phase >= 0 && weight_block.group == previous.group && !plan_.depthwise;
    if (weight_block.phase != previous.phase) {
      const Phase next = make_phase(plan_.problem, weight_block.phase);
      for (int i = 0; filled && i < kSpatialAxes; ++i)
        filled = next.axes[i].reads_like(phase_.axes[i]);
      phase_ = next;
    }
    const Box box = whole_box.clipped_to(phase_);
    if (box.pixels() == 0) return regions_.clear();
    if (moved) {
      format_ = plan_.format(phase_, weight_block.columns);
      window_.lay_out(phase_, box, format_, kernel_.row_run);
      regions_.arrange(phase_, box, window_, kernel_.row_run, plan_.trim);
    }
    if (filled) return;
    const Index channel =
        (plan_.depthwise ? weight_block.column / plan_.fan_out : weight_block.group) * plan_.fan_in;
    base_ = window_.fill(channel);
    if (!plan_.corrects_sums) return;
    const auto& [depth, height, width] = phase_.axes;
    const Index image_rows = depth.result_size * height.result_size * width.result_size;
    zeros_.clear();
    Index image_end = 0;
    std::int32_t zero = 0;
    for (const Index row : regions_.result_rows) {
      if (row >= image_end) {
        image_end = (row / image_rows + 1) * image_rows;
        zero = unsigned_zero(images_.image(row / image_rows).at(0, channel));
      }
      zeros_.push_back(zero);
    }
  }

  // Calls `visit(z, y, x, k, channels)` for each of `taps` that has channels within this chunk of
  // K. `k` is where they start within the chunk. If `line_channels` is not 0, a line of taps along
  // the last axis is visited once, as its first tap with that many channels.
  template <class Visit>
  void for_taps(const std::array<Interval, kSpatialAxes>& taps, Interval chunk, Index channels,
                Index line_channels, Visit visit) const {
    const Index line_depth = plan_.line_depth(phase_);
    for (Index z = taps[0].first; z < taps[0].end; ++z) {
      for (Index y = taps[1].first; y < taps[1].end; ++y) {
        const Index line = (z * phase_.axes[1].taps + y) * line_depth;
        if (line >= chunk.end || line + line_depth <= chunk.first) continue;
        const Index passed =
            line_channels || line >= chunk.first ? 0 : (chunk.first - line) / plan_.tap_depth;
        for (Index x = larger(taps[2].first, passed); x < taps[2].end; ++x) {
          const Index start = line + x * plan_.tap_depth;
          if (start >= chunk.end) break;
          const Index end = line_channels ? line + line_channels : start + channels;
          const Interval overlap = {larger(start, chunk.first), smaller(end, chunk.end)};
          if (overlap.size() > 0)
            visit(z, y, x, overlap.first - chunk.first,
                  Interval{overlap.first - start, overlap.end - start});
          if (line_channels) break;
        }
      }
    }
  }

  void list_blocks(const Region& region, Interval chunk, const Panels& panels) {
    blocks_.clear();
    const Index size = size_of(kernel_.a_type), plane = format_.pitch / format_.fan_in * size;
    auto taps = region.taps;
    // An unrolled line is one block, padding and all.
    if (plan_.unrolled) taps[2] = {0, phase_.axes[2].taps};
    for_taps(taps, chunk, plan_.tap_depth, format_.line_pitch,
             [&](Index z, Index y, Index x, Index k, Interval channels) {
               const Index tap = window_.tap_offset(z, y, x);
               if (plan_.grouped)
                 return blocks_.push_back({tap, panels.offset(k), channels.size()});
               if (plan_.depthwise) {
                 for (Index c = channels.first; c < channels.end; ++c)
                   blocks_.push_back({tap + c * plane, k++ * panels.row_stride, 1});
                 return;
               }
               const Block block = {tap + channels.first * size, panels.offset(k), channels.size()};
               Block* last = blocks_.empty() ? nullptr : &blocks_.back();
               if (last && last->a + last->depth * size == block.a &&
                   last->b + panels.offset(last->depth) == block.b) {
                 last->depth += block.depth;
               } else {
                 blocks_.push_back(block);
               }
             });
  }

  void pack_depthwise(const Panels& panels, Index k, Index weight_set, Index tap,
                      const WeightBlock& weight_block, Interval channels) {
    const Index fan_out = plan_.fan_out, first = weight_block.column / fan_out;
    // The columns of all groups lie at one stride, except in a data gradient with several of each.
    const bool even = plan_.problem.pass == Pass::kForward || fan_out == 1;
    const Index columns = even ? weight_block.columns : fan_out;
    for (Index n = 0; n < weight_block.columns; n += columns) {
      Matrix weights =
          plan_.filters.matrix(weight_set, tap, first + n / fan_out).at(channels.first, 0);
      if (even && plan_.problem.pass == Pass::kData) {
        weights.column_stride = plan_.fan_in;
        weights.zero_column_stride = plan_.fan_in * weights.zero_row_stride;
      }
      const Rows to = {panels.data + panels.offset(k) + n * size_of(kernel_.b_type),
                       panels.row_stride};
      packer_.gather(to, kernel_.b_type, weights, channels.size(), columns);
    }
  }

  void pack_grouped(const Panels& panels, Index k, Index weight_set, Index tap,
                    const WeightBlock& weight_block) {
    const bool transposed = plan_.problem.pass == Pass::kData;
    const Matrix first = plan_.filters.matrix(weight_set, tap, weight_block.column / plan_.fan_out);
    const Rows weights = {tap_.reserve(plan_.fan_in * weight_block.columns * 4),
                          weight_block.columns * 4};
    packer_.gather(weights, DType::kF32, transposed ? first.transposed() : first, plan_.fan_in,
                   weight_block.columns);
    for_exchanged(kernel_, weights, {panels.data + panels.offset(k), panels.panel_stride},
                  weight_block.columns, transposed,
                  [](float weight, float& slot) { slot = weight; });
  }

  void pack(const Panels& panels, Interval chunk, const WeightBlock& weight_block,
            Index weight_set) {
    if (plan_.depth(phase_) != phase_.taps() * plan_.fan_in)
      std::memset(panels.data, 0, panels.bytes());
    const auto& axes = phase_.axes;
    const std::array all = {Interval{0, axes[0].taps}, Interval{0, axes[1].taps},
                            Interval{0, axes[2].taps}};
    // Where a line of taps is contiguous in the weights, it is packed as one matrix. Then even a
    // few channels fill the microkernel's 4-byte words.
    const bool lines =
        plan_.problem.pass == Pass::kForward && plan_.tap_depth == plan_.fan_in && !plan_.depthwise;
    for_taps(all, chunk, plan_.fan_in, lines ? plan_.line_values() : 0,
             [&](Index z, Index y, Index x, Index k, Interval channels) {
               const Index coordinates[] = {z, y, x};
               Index tap = 0;
               for (int i = 0; i < kSpatialAxes; ++i)
                 tap = tap * axes[i].weight_size + axes[i].weight_start +
                       coordinates[i] * axes[i].weight_step;
               if (plan_.grouped) return pack_grouped(panels, k, weight_set, tap, weight_block);
               if (plan_.depthwise)
                 return pack_depthwise(panels, k, weight_set, tap, weight_block, channels);
               const Matrix weights = plan_.filters.matrix(weight_set, tap, weight_block.group);
               packer_.pack(panels, kernel_.b_type, k,
                            weights.at(channels.first, weight_block.column), channels.size());
             });
  }

  void multiply(const WeightBlock& weight_block, Index part, Index weight_set, Byte* weights,
                Byte* column_sums, bool packed) {
    const Interval chunks = share({0, plan_.chunks(phase_)}, part, plan_.parts);
    const Index* const targets = result_rows(part);
    const Index first = chunks.first * plan_.chunk_depth, row_run = kernel_.row_run;
    const Index end = smaller(chunks.end * plan_.chunk_depth, plan_.depth(phase_));
    const bool corrects = plan_.corrects_sums;
    if (chunks.size() > 1)
      multiplier_.begin(Index(regions_.result_rows.size()), weight_block.columns);
    for (Index k = first; k == first || k < end; k += plan_.chunk_depth) {
      const Interval range = {k, smaller(k + plan_.chunk_depth, end)};
      const Chunk chunk = {k == first, range.end == end};
      Panels panels(kernel_, range.size(), weight_block.columns);
      panels.data = weights;
      Upcoming next_weights;
      if (given_) {
        const Interval columns = {weight_block.column, weight_block.column + weight_block.columns};
        panels = given_.block(weight_block.group, range, columns);
        if (!std::exchange(has_started_, true)) given_.note_first(panels);
        const bool is_cached = packed || (is_repeat_ && plan_.slices > 1);
        if (!is_cached && (!chunk.last || takes_several_blocks_))
          next_weights = given_.after(weight_block.group, range, columns, plan_.chunk_depth);
      } else if (!packed) {
        pack(panels, range, weight_block, weight_set);
      }
      if (!packed && corrects) multiplier_.sum_columns(panels, chunk, column_sums);
      for (const Region& region : regions_.regions) {
        const Interval runs = {larger(region.runs.first, runs_.first),
                               smaller(region.runs.end, runs_.end)};
        if (runs.size() <= 0) continue;
        list_blocks(region, range, panels);
        const Index slot = runs.first * row_run;
        const RowSet rows = {base_, std::span(regions_.starts).subspan(runs.first, runs.size()),
                             window_.step(2), format_.in_place};
        const Destination destination = {
            targets + slot, weight_block.group * plan_.columns + weight_block.column,
            corrects ? zeros_.data() + slot : nullptr,
            corrects ? reinterpret_cast<std::int32_t*>(column_sums) : nullptr, slot};
        multiplier_.prefetch_meanwhile(
            next_weights.shares(runs.first - runs_.first, runs.end - runs_.first, runs_.size()));
        multiplier_.multiply(rows, panels, blocks_, chunk, output_.target(), destination);
      }
    }
  }

  const bool takes_several_blocks_;
  const ConvolutionPlan& plan_;
  const Microkernel& kernel_;
  const PackedWeights& given_;
  const Images& images_;
  const SplitOutput& output_;
  Window window_;
  Packer packer_;
  Multiplier multiplier_;
  Scratch weights_, tap_;
  std::pair<Index, Index> packed_ = {-1, -1};  // The weight set and bundle in `weights_`.
  bool is_repeat_ = false;                     // Whether the last task had the same weights.
  bool has_started_ = false;
  // What the rows have been prepared for.
  Box box_ = {};
  WeightBlock previous_;
  Interval runs_ = {0, 0};  // Of the task's slice.
  Phase phase_;
  PixelFormat format_;
  Regions regions_;
  const Byte* base_ = nullptr;
  std::vector<std::int32_t> zeros_;
  std::vector<Index> part_rows_;
  std::vector<Block> blocks_;
};

}  // namespace

void run(const Convolution& problem, const Threads& all_threads) {
  if (const auto product = as_matmul(problem)) return run(*product, all_threads);
  if (problem.packed_rhs.data && (sliding::suits(problem) || problem.pass != Pass::kForward))
    throw std::invalid_argument("this convolution takes no packed weights");
  if (sliding::suits(problem)) return sliding::run(problem, all_threads);
  if (problem.pass == Pass::kWeights) return weight_gradient(problem, all_threads);
  ConvolutionPlan plan(problem);
  const PackedWeights given(problem, plan.packed_shape());
  const double terms = double(plan.largest.taps() * plan.fan_in);
  const Threads threads = all_threads.for_work(double(problem.result.elements()) *
                                               (terms + plan.tuning.work_per_result));
  if (const auto tiling = winograd::choose_tiling(problem, plan.kernel))
    return winograd::convolve(problem, *tiling, plan.isa, plan.kernel, threads);
  const BoxGrid grid = plan.divide(threads);
  const Images images(problem, problem.lhs);
  const Output output(*plan.isa.routines, problem, problem.result.rank() - 1);
  const Index columns = problem.result.shape.back();
  const SplitOutput split(*plan.isa.routines, output, plan.parts,
                          problem.result.elements() / columns, columns, plan.kernel.sum_type);
  const Index pieces = grid.count() * plan.slices,
              bundles = ceil_div(plan.weight_blocks(), plan.bundle);
  const Index fewest_to_join = plan.fewest_to_join(grid);
  run_tasks(threads, plan.filters.sets * bundles * pieces, [&](TaskQueue& queue) {
    Worker worker(plan, given, images, split, threads);
    while (const auto task = queue.next(fewest_to_join)) {
      Digits digits(*task);
      const TeamTask place(digits, pieces, bundles, plan.teams);
      const Index set = digits.rest();
      worker.run(set, place.block, grid.box(place.piece / plan.slices, set * plan.filters.images),
                 place.piece % plan.slices);
    }
  });
  split.combine(threads);
}

PackedLayout best_packing(const Convolution& problem) {
  if (problem.pass != Pass::kForward || sliding::suits(problem)) return {};
  if (const auto product = as_matmul(problem)) return best_packing(*product);
  const ConvolutionPlan plan(problem);
  const auto shape = plan.packed_shape();
  if (!shape || winograd::choose_tiling(problem, plan.kernel)) return {};
  return shape->layout().value_or(PackedLayout());
}

std::string kernel_name(const Convolution& problem) {
  if (const auto product = as_matmul(problem)) return kernel_name(*product);
  if (sliding::suits(problem)) return sliding::kKernelName;
  if (problem.pass == Pass::kWeights) return weight_gradient_kernel(problem);
  return winograd::kernel_name(problem, ConvolutionPlan(problem).kernel);
}

}  // namespace xdnn::cpu
