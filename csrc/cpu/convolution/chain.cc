// Runs a chain of convolutions depth first. A thread takes a *band*, which is some rows of one
// image, through all the layers, so what lies between them stays in its second-level cache. A row
// here is one position of the first spatial axis.
//
// Each layer runs as an ordinary convolution of a few rows, whose sums have their usual order.
#include <cstring>
#include <utility>

#include "cpu/isa/isa.h"
#include "cpu/operations.h"
#include "cpu/runtime/index_map.h"
#include "cpu/runtime/memory.h"

namespace xdnn::cpu {
namespace {

using Layers = std::span<const Convolution>;

Index row_bytes(const Array& array) { return array.elements(2) * size_of(array.type); }

// The rows of x that these rows of the result read, padding included.
Interval reach(const Convolution& layer, Interval rows) {
  const SpatialAxis& axis = layer.axes[row_axis(layer)];
  return {rows.first * axis.stride - axis.padding,
          (rows.end - 1) * axis.stride - axis.padding + (axis.kernel - 1) * axis.dilation + 1};
}

// For a band of this height: the most rows of each layer's result that are needed at once.
std::vector<Index> held_rows(Layers layers, Index height) {
  std::vector<Index> rows(layers.size(), height);
  for (std::size_t i = layers.size() - 1; i > 0; --i)
    rows[i - 1] = smaller(reach(layers[i], {0, rows[i]}).size(), layers[i].lhs.shape[1]);
  return rows;
}

Index held_bytes(Layers layers, Index height) {
  const std::vector<Index> rows = held_rows(layers, height);
  Index bytes = 0;
  for (std::size_t i = 0; i < layers.size(); ++i) bytes += rows[i] * row_bytes(layers[i].result);
  return bytes;
}

// Makes `part` some rows of one image of `whole`, along those of the two axes that it has.
void take_rows(Array& part, const Array& whole, Index image, Interval rows) {
  if (!whole.data) return;
  part.data =
      whole.data + (image * whole.stride(0) + rows.first * whole.stride(1)) * size_of(whole.type);
  part.shape[0] = 1;
  part.shape[1] = whole.shape[1] == 1 ? 1 : rows.size();
}

class Worker {
 public:
  // Every chain asks for the whole `budget`, and so gets the memory that the last one left cached.
  Worker(Layers layers, Index height, Index budget) : layers_(layers), stages_(layers.size()) {
    const std::vector<Index> rows = held_rows(layers, height);
    Byte* next = memory_.reserve(larger(held_bytes(layers, height), budget) +
                                 std::ssize(layers) * kMaxVectorBytes);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      stages_[i] = {layers[i], next};
      stages_[i].part.batch = 1;
      next += round_up(rows[i] * row_bytes(layers[i].result), kMaxVectorBytes);
    }
  }

  void run(Index image, Interval band) {
    if (std::exchange(image_, image) != image) {
      for (Stage& stage : stages_) stage.held = {0, 0};
    }
    compute(layers_.size() - 1, band, nullptr);
  }

 private:
  struct Stage {
    Convolution part;  // The layer, cut down to some rows.
    Byte* buffer = nullptr;
    Interval held = {0, 0};  // The rows of its result in the buffer.
  };

  // Returns the address of these rows of a layer's result. Those that the last band needed too are
  // not computed again.
  Byte* hold(std::size_t index, Interval rows) {
    Stage& stage = stages_[index];
    const Index bytes = row_bytes(layers_[index].result);
    const Interval old = std::exchange(stage.held, rows);
    const Index kept =
        rows.first < old.first ? 0 : larger(smaller(old.end, rows.end) - rows.first, 0);
    if (kept > 0)
      std::memmove(stage.buffer, stage.buffer + (rows.first - old.first) * bytes, kept * bytes);
    if (kept < rows.size())
      compute(index, {rows.first + kept, rows.end}, stage.buffer + kept * bytes);
    return stage.buffer;
  }

  // Writes these rows of a layer's result to `buffer`, or else to their place in the result.
  void compute(std::size_t index, Interval rows, Byte* buffer) {
    const Convolution& layer = layers_[index];
    Convolution& part = stages_[index].part;
    const Interval padded = reach(layer, rows);
    const Interval read = {larger(padded.first, 0), smaller(padded.end, layer.lhs.shape[1])};
    SpatialAxis& axis = part.axes[row_axis(layer)];
    axis.input = read.size(), axis.output = rows.size(), axis.padding = read.first - padded.first;
    take_rows(part.lhs, layer.lhs, image_, read);
    take_rows(part.lhs.zero_point, layer.lhs.zero_point, image_, read);
    take_rows(part.result, layer.result, image_, rows);
    for (std::size_t step = 0; step < layer.steps.size(); ++step) {
      for (std::size_t i = 0; i < layer.steps[step].operands.size(); ++i)
        take_rows(part.steps[step].operands[i], layer.steps[step].operands[i], image_, rows);
    }
    if (index > 0) part.lhs.data = hold(index - 1, read);
    if (buffer) part.result.data = buffer;
    cpu::run(part, Threads());
  }

  const Layers layers_;
  std::vector<Stage> stages_;
  Scratch memory_;
  Index image_ = -1;
};

void run_in_turn(Layers layers, const Threads& threads) {
  Scratch memory[2];
  Byte* x = layers[0].lhs.data;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    Convolution layer = layers[i];
    layer.lhs.data = x;
    if (i + 1 < layers.size()) x = layer.result.data = memory[i % 2].reserve(layer.result.bytes());
    run(layer, threads);
  }
}

}  // namespace

void run(const ConvolutionChain& problem, const Threads& threads) {
  const Layers layers = problem.layers;
  const Tuning& tuning = *current_isa().tuning;
  const Array& result = layers.back().result;
  const Index images = result.shape[0], rows = result.shape[1];
  const Index budget =
      larger(Index(tuning.band_cache_share * double(cache_bytes())), tuning.min_band_bytes);
  // Each thread computes the halo of its first band once more, which few rows do not repay.
  const Index halo = held_rows(layers, 1)[0];
  if (threads.count > 1 && images * layers[0].result.shape[1] < threads.count * halo)
    return run_in_turn(layers, threads);

  const bool fits = images * held_bytes(layers, rows) <= threads.count * budget;
  Index height = ceil_div(rows, ceil_div(fits ? threads.count : threads.wanted_tasks(), images));
  while (height > 1 && held_bytes(layers, height) > budget) height = height * 7 / 8;
  height = even_piece(rows, height);
  prefer_huge_pages(result.data, result.bytes());
  run_tasks(threads, images * ceil_div(rows, height), [&](TaskQueue& queue) {
    Worker worker(layers, height, budget);
    while (const auto task = queue.next()) {
      Digits digits(*task);
      const Interval band = take_block(digits, rows, height);
      worker.run(digits.rest(), band);
    }
  });
}

std::string kernel_name(const ConvolutionChain&) { return "depth first"; }

}  // namespace xdnn::cpu
