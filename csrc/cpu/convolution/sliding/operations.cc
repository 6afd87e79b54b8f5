// A task takes a box through the kernel, one line of outputs at a time, while it prefetches what
// the next line reads.
#include "cpu/convolution/sliding/operations.h"

#include <cstring>
#include <numeric>

#include "cpu/convolution/filters.h"
#include "cpu/convolution/sliding/lines.h"
#include "cpu/gemm/bias_gradient.h"
#include "cpu/gemm/output.h"
#include "cpu/kernels/contracts/depthwise.h"

namespace xdnn::cpu::sliding {
namespace {

class Worker {
 public:
  Worker(const Plan& plan, const Routines& routines, const Images& source)
      : plan_(plan),
        routines_(routines),
        tap_count_(plan.height.phases[0].weight_size * plan.width.phases[0].weight_size),
        lines_(plan, routines, source),
        inputs_(plan.height.phases[0].weight_size),
        tap_rows_(inputs_.size()),
        outputs_(plan.box_pixels + kDepthwiseSlack) {
    taps_ = {zeroed(tap_memory_, tap_count_ * plan.pitch()), plan.pitch()};
    const Index bytes = (plan.box_pixels + 1) * plan.pitch();
    const bool has_slack = plan.channels % plan.lanes != 0;
    copy_ = {has_slack ? zeroed(copy_memory_, bytes) : copy_memory_.reserve(bytes), plan.pitch()};
  }

  // `next` is the box that will probably follow.
  void convolve(const Box& box, const Box& next, const Filters& filters, const Output& output,
                DType result_type) {
    const Matrix weights = filters.matrix(box.image / filters.images, 0, box.channels.first);
    if (std::exchange(held_weights_, weights.data) != weights.data) {
      routines_.convert(taps_, DType::kF32, {weights.data, weights.type, plan_.channels, 1},
                        tap_count_, box.channels.size());
    }
    auto steps = output.light_steps(box.channels.first);
    if (steps && steps->has_residual) steps.reset();
    const bool is_direct =
        (steps || output.takes_directly(result_type)) && plan_.takes_in_place(result_type);
    const Index height = plan_.height.phases[0].result_size;
    const auto first_row = [&](const Box& line) {
      return line.image * height * width() + first_pixel(line);
    };
    const Matrix result = {output.rows().data, result_type, plan_.channels, 1};
    for_lines(box, next, [&](const Box& line, const Box& following) {
      if (is_direct) {
        if (!plan_.warm)
          prefetch(result.at(first_row(following), following.channels.first), following);
        return run_line(routines_.depthwise->convolve, line,
                        result.at(first_row(line), line.channels.first), steps ? &*steps : nullptr);
      }
      result_rows_.resize(line.pixels.size());
      std::iota(result_rows_.begin(), result_rows_.end(), first_row(line));
      if (!plan_.warm)
        output.list_prefetches(result_rows_, line.channels.first, line.channels.size(),
                               prefetches_);
      run_line(routines_.depthwise->convolve, line, copied());
      output.finish(copy_, DType::kF32, line.pixels.size(), line.channels.size(), first_row(line),
                    1, line.channels.first);
    });
  }

  // Adds a box's sums to `totals`, which has a row for each tap. Calls `visit(pixels)` with each
  // line of y, once that is in the cache.
  template <class Visit>
  void add_gradient(const Box& box, const Box& next, const Images& y, Rows totals, Visit visit) {
    std::memset(taps_.data, 0, tap_count_ * taps_.stride);
    const Index channels = box.channels.size();
    const auto pixels = [&](const Box& line) {
      return y.image(line.image).at(first_pixel(line), line.channels.first);
    };
    for_lines(box, next, [&](const Box& line, const Box& following) {
      const bool in_place = plan_.takes_in_place(y.type());
      if (!in_place)
        routines_.convert(copy_, DType::kF32, pixels(line), line.pixels.size(), channels);
      prefetch(pixels(following), following);
      run_line(routines_.depthwise->add_gradient, line, in_place ? pixels(line) : copied());
      visit(pixels(line));
    });
    for (Index tap = 0; tap < tap_count_; ++tap) {
      auto* total = reinterpret_cast<float*>(totals[tap]);
      const auto* sums = reinterpret_cast<const float*>(taps_[tap]);
      for (Index n = 0; n < channels; ++n) total[n] += sums[n];
    }
  }

 private:
  Index width() const { return plan_.width.phases[0].result_size; }
  Index first_pixel(const Box& line) const { return line.rows.first * width() + line.pixels.first; }
  Matrix copied() const { return {copy_.data, DType::kF32, plan_.block, 1}; }

  void prefetch(const Matrix& pixels, const Box& line) {
    prefetches_.add({pixels, line.pixels.size(), line.channels.size()});
  }

  template <class Visit>
  void for_lines(const Box& box, const Box& next, Visit visit) {
    lines_.move_to(box);
    for (Index row = box.rows.first; row < box.rows.end; ++row) {
      const Box following = row + 1 < box.rows.end ? box.line(row + 1) : next.line(next.rows.first);
      if (!plan_.warm) lines_.list_prefetches(box.line(row), following, prefetches_);
      visit(box.line(row), following);
    }
  }

  // Rows of taps that fall on padding are left out.
  void run_line(void (*kernel)(const DepthwiseLine&), const Box& line, const Matrix& outputs,
                const LightSteps* steps = nullptr) {
    const Index row = line.rows.first, row_phases = Index(plan_.height.phases.size());
    const PhaseAxis& y = plan_.height.phases[row % row_phases];
    const Interval taps = y.real_taps(row / row_phases);
    const Rows pixels = {const_cast<Byte*>(outputs.data),
                         outputs.row_stride * size_of(outputs.type)};
    for (const PhaseAxis& x : plan_.width.phases) {
      const Interval some = Axis::outputs(x, line.pixels);
      if (some.size() == 0) continue;
      const Index tap_rows = x.taps > 0 ? taps.size() : 0;
      for (Index i = 0; i < tap_rows; ++i) {
        const Index tap = taps.first + i;
        inputs_[i] = lines_.at(y.position(row / row_phases, tap), x.position(some.first));
        tap_rows_[i] =
            taps_[(y.weight_start + tap * y.weight_step) * x.weight_size + x.weight_start];
      }
      const Index first = x.result_start + some.first * x.result_step - line.pixels.first;
      for (Index p = 0; p < some.size(); ++p) outputs_[p] = pixels[first + p * x.result_step];
      // Outputs past the end go to a spare pixel.
      std::fill_n(outputs_.begin() + some.size(), kDepthwiseSlack, copy_[plan_.box_pixels]);
      const auto lines = prefetches_.take();
      kernel({.inputs = inputs_.data(),
              .outputs = outputs_.data(),
              .input_type = lines_.type(),
              .output_type = outputs.type,
              .taps = tap_rows_.data(),
              .tap_stride = x.weight_step * taps_.stride,
              .tap_rows = tap_rows,
              .taps_in_row = x.taps,
              .stride = x.step,
              .pixels = some.size(),
              .channels = line.channels.size(),
              .prefetches = lines.data(),
              .prefetch_count = Index(lines.size()),
              .steps = steps});
    }
  }

  const Plan& plan_;
  const Routines& routines_;
  const Index tap_count_;
  Lines lines_;
  Scratch tap_memory_, copy_memory_;
  Rows taps_;  // The weights, or the sums of their gradient.
  Rows copy_;  // A line of sums or of y, where the kernel cannot use the array itself.
  const Byte* held_weights_ = nullptr;
  SmallVector<const Byte* const*, 7> inputs_;
  SmallVector<Byte*, 7> tap_rows_;
  std::vector<Byte*> outputs_;
  std::vector<Index> result_rows_;
  PrefetchList prefetches_;
};

void convolve(const Convolution& problem, Plan& plan, const Routines& routines,
              const Threads& threads) {
  const Filters filters(problem);
  const Images source(problem, problem.lhs);
  const Output output(routines, problem, problem.result.rank() - 1);
  const bool warm = plan.warm;
  const Index images = filters.sets * filters.images,
              wanted = ceil_div(threads.wanted_tasks(), warm ? 2 : 1);
  if (warm) plan.shorten(ceil_div(wanted, images));
  const Index boxes = images * plan.boxes_in_image();
  plan.narrow(ceil_div(wanted, boxes));
  const Index blocks = plan.blocks(), tasks = boxes * blocks;
  // Consecutive tasks go down an image, and so share lines. A warm input is shared out by rows
  // instead, as in the layers around it, so that a thread reads what it has just written.
  const Index boxes_in_turn = warm ? 1 : plan.boxes_in_image();
  const auto box = [&](Index task) {
    Digits digits(smaller(task, tasks - 1));
    const Index in_turn = digits.take(boxes_in_turn), block = digits.take(blocks);
    return plan.box(digits.rest() * boxes_in_turn + in_turn, block);
  };
  run_tasks(threads, tasks, [&](TaskQueue& queue) {
    Worker worker(plan, routines, source);
    while (const auto task = queue.next())
      worker.convolve(box(*task), box(*task + 1), filters, output, problem.result.type);
  });
}

Index gradient_parts(const Convolution& problem, const Plan& plan, Index sets) {
  const Index boxes = problem.batch * plan.boxes_in_image();
  const Index pixels = problem.batch * problem.axes[1].output * problem.axes[2].output;
  const Index taps = problem.axes[1].kernel * problem.axes[2].kernel;
  const Index wanted = smaller(plan.tuning.sliding_gradient_tasks / (sets * plan.blocks()),
                               pixels / (plan.tuning.sliding_part_pixels_per_tap * taps));
  // A box adds up fewer than half a segment of tiles.
  return larger(smaller(wanted, boxes), ceil_div(boxes, kLongestSegment / 2));
}

void weight_gradient(const Convolution& problem, Plan& plan, const Routines& routines,
                     const Threads& threads) {
  const Index taps = problem.axes[1].kernel * problem.axes[2].kernel;
  const Index sets = problem.result.elements() / (taps * plan.channels);
  const Index boxes = problem.batch * plan.boxes_in_image();
  const Index parts = gradient_parts(problem, plan, sets);
  const Images x(problem, problem.lhs), y(problem, problem.rhs);
  const Output output(routines, problem, problem.result.rank() - 1);
  const SplitOutput split(routines, output, parts, sets * taps, plan.channels, DType::kF32);
  BiasGradient bias_gradient(routines, problem, parts);
  plan.narrow(ceil_div(threads.wanted_tasks(), sets * parts));
  const Index blocks = plan.blocks(), tasks = sets * parts * blocks;
  // The boxes of a task, among those of all sets.
  const auto boxes_of = [&](Index task) {
    const Index set = task / blocks / parts;
    return share({set * boxes, (set + 1) * boxes}, task / blocks % parts, parts);
  };
  run_tasks(threads, tasks, [&](TaskQueue& queue) {
    Worker worker(plan, routines, x);
    Scratch memory;
    while (const auto task = queue.next()) {
      const Index block = *task % blocks, part = *task / blocks % parts;
      const Rows totals = {zeroed(memory, taps * plan.pitch()), plan.pitch()};
      const Interval some = boxes_of(*task), channels = plan.box(0, block).channels;
      for (Index index = some.first; index < some.end; ++index) {
        const Index following = smaller(*task + 1, tasks - 1);
        const Box box = plan.box(index, block);
        const Box next = index + 1 < some.end
                             ? plan.box(index + 1, block)
                             : plan.box(boxes_of(following).first, following % blocks);
        worker.add_gradient(box, next, y, totals, [&](const Matrix& dy) {
          if (bias_gradient.is_of_rhs()) bias_gradient.add(part, dy, box.pixels.size(), channels);
        });
      }
      split.target().finish(totals, DType::kF32, taps, channels.size(),
                            split.first_row(part) + some.first / boxes * taps, 1, channels.first);
    }
  });
  split.combine(threads);
  bias_gradient.finish(bias_gradient.is_of_rhs(), threads);
}

}  // namespace

bool suits(const Convolution& problem) {
  const auto& [depth, height, width] = problem.axes;
  const auto is_read_as_f32 = [](const Factor& factor) {
    return is_float(factor.type) && factor.type != DType::kF64 && factor.elements() > 0;
  };
  const auto slides = [](const SpatialAxis& axis) {
    return axis.dilation == 1 && axis.stride <= 2;
  };
  return problem.groups > 1 && problem.channels == 1 && problem.features == 1 &&
         is_read_as_f32(problem.lhs) && is_read_as_f32(problem.rhs) &&
         depth.input * depth.kernel * depth.output == 1 && depth.padding == 0 && slides(height) &&
         slides(width) && width.kernel > 1 && height.kernel * width.kernel <= kLongestSegment;
}

void run(const Convolution& problem, const Threads& threads) {
  const Isa& isa = current_isa();
  Plan plan(problem, isa);
  const bool is_gradient = problem.pass == Pass::kWeights;
  const double outputs = double((is_gradient ? problem.rhs : problem.result).elements());
  const double taps = double(problem.axes[1].kernel * problem.axes[2].kernel);
  const Threads some = threads.for_work(outputs * (taps + isa.tuning->work_per_result));
  (is_gradient ? weight_gradient : convolve)(problem, plan, *isa.routines, some);
}

}  // namespace xdnn::cpu::sliding
