#include "cuda/operations.h"

#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/norm/norms.h"
#include "cuda/shared/tiling.h"
#include "cuda/tiles/tensor_core_tiles.h"
#include "gpu/layers.h"
#include "gpu/operations.h"

namespace xdnn::cuda {
namespace {

struct TunedKernel {
  const char* name;
  Launch (*convolve)(const Convolution&);
  Launch (*weight_gradient)(const Convolution&);
};

// The first that takes a problem runs it.
constexpr TunedKernel kTunedKernels[] = {
    {"tuned depthwise, sliding", plan_sliding_channels, plan_sliding_channels_gradient},
    {"tuned for groups, sliding", plan_sliding_groups, plan_sliding_groups_gradient},
    {"tuned depthwise, on tensor cores", plan_toeplitz, plan_toeplitz_gradient},
    {"tuned depthwise", plan_depthwise, plan_depthwise_gradient},
    {"tuned for few channels, on tensor cores", plan_narrow, plan_narrow_gradient}};

struct Choice {
  const char* name = nullptr;
  Launch launch;
};

// What kernels.h asks of every problem.
bool may_be_tuned(const Convolution& problem) {
  const DType type = problem.lhs.type;
  const auto is_empty = [](const Array* array) { return array->elements() == 0; };
  return is_float(type) && type != DType::kF64 && problem.rhs.type == type &&
         problem.result.type != DType::kF64 && OutputTiling::can_hold(problem) &&
         std::ranges::none_of(problem.factors_and_result(), is_empty);
}

// The tuned kernels use 16-byte accesses wherever shapes allow them. XLA aligns every buffer so.
void require_alignment(const Convolution& problem) {
  for (const Array* array : problem.factors_and_result()) {
    if (!is_aligned(array->data, kVectorBytes))
      throw std::invalid_argument("a buffer is not aligned to 16 bytes");
  }
}

Choice choose(const Convolution& problem) {
  if (!may_be_tuned(problem)) return {};
  // These fill the tiles of the general kernels, which have tensor cores for 16 bits too.
  if (size_of(problem.lhs.type) == 2 && smaller(problem.channels, problem.features) >= 64)
    return {};
  for (const TunedKernel& kernel : kTunedKernels) {
    const auto plan = problem.pass == Pass::kWeights ? kernel.weight_gradient : kernel.convolve;
    if (Launch launch = plan(problem)) return {kernel.name, std::move(launch)};
  }
  return {};
}

Choice choose(const NormalizedConvolution& problem) {
  if (problem.outer_rank > 0 || !may_be_tuned(problem)) return {};
  return {"tuned depthwise, sliding, with the norm of its input",
          problem.pass == Pass::kWeights ? plan_normalized_channels_gradient(problem)
                                         : plan_normalized_channels(problem)};
}

Choice choose(const NormStatistics& problem) {
  return {"tuned norm, statistics only", plan_norm(problem)};
}

// The problem at one index of its outer axes.
Convolution slice(Convolution problem, Index index) {
  const Dimensions outer = problem.result.shape;
  const auto narrow = [&](Array& array) {
    Index rest = index, offset = 0;
    for (int axis = problem.outer_rank - 1; axis >= 0; rest /= outer[axis--])
      offset += rest % outer[axis] * array.stride(axis);
    if (array.data) array.data += offset * size_of(array.type);
    std::fill_n(array.shape.begin(), smaller(problem.outer_rank, array.rank()), 1);
  };
  narrow(problem.lhs), narrow(problem.rhs), narrow(problem.result), narrow(problem.accumulator);
  for (Step& step : problem.steps) std::ranges::for_each(step.operands, narrow);
  return problem;
}

// The tuned kernels take no outer axes. This folds them into the batch, or else gives one problem
// for each outer index. It gives none if neither works.
std::vector<Convolution> without_outer_axes(const Convolution& problem) {
  constexpr Index kMostLaunches = 16;
  const auto outer_size = [&](const Array& array) {
    return array.elements() / larger(array.elements(problem.outer_rank), 1);
  };
  const Index count = outer_size(problem.result);
  std::vector<Convolution> parts;
  if (problem.pass != Pass::kWeights && outer_size(problem.rhs) == 1 &&
      outer_size(problem.lhs) == count) {
    parts.push_back(problem);
    parts[0].batch *= count;
  } else if (count <= kMostLaunches) {
    for (Index i = 0; i < count; ++i) parts.push_back(slice(problem, i));
    for (const Step& step : problem.steps) {
      for (int axis = 0; step.op == Op::kDropout && axis < problem.outer_rank; ++axis) {
        if (step.index_strides[axis] != 0) return {};
      }
    }
  }
  return parts;
}

template <class AnyProblem>
concept IsNorm = std::same_as<AnyProblem, Norm> || std::same_as<AnyProblem, ChannelNorm>;

// These have no general kernel: where `describe` finds no tuned one, a program runs the whole norm.
template <class AnyProblem>
concept OnlyTuned =
    std::same_as<AnyProblem, NormStatistics> || std::same_as<AnyProblem, NormalizedConvolution>;

void enqueue(const auto& problem, Stream stream) { gpu::run(problem, stream); }

void enqueue(const IsNorm auto& problem, Stream stream) {
  const Launch launch = plan_norm(problem);
  launch ? launch(stream) : gpu::run(problem, stream);
}

template <OnlyTuned AnyProblem>
void enqueue(const AnyProblem& problem, Stream stream) {
  if constexpr (std::is_base_of_v<Convolution, AnyProblem>) require_alignment(problem);
  if (const Launch launch = choose(problem).launch) return launch(stream);
  if (!stream.is_dry()) throw std::invalid_argument("no tuned kernel takes this problem");
}

void enqueue(const Matmul& problem, Stream stream) {
  gpu::run(problem, stream, tensor_core_tiles());
}

void enqueue(const DequantizingMatmul& problem, Stream stream) {
  if (reads_weights_in_place(problem)) return gpu::run(problem, stream);
  gpu::run(dequantize(problem, stream), stream);
}

void enqueue(const Convolution& problem, Stream stream) {
  const std::vector<Convolution> parts = without_outer_axes(problem);
  std::vector<Launch> launches;
  for (const Convolution& part : parts) launches.push_back(choose(part).launch);
  if (launches.empty() || !launches[0]) return gpu::run(problem, stream, tensor_core_tiles());
  require_alignment(problem);
  for (const Launch& launch : launches) launch(stream);
}

}  // namespace

template <class AnyProblem>
void run(const AnyProblem& problem, CUstream_st* stream, Allocate allocate) {
  enqueue(problem, Stream(stream, std::move(allocate)));
}

template <class AnyProblem>
void dry_run(const AnyProblem& problem, Allocate allocate) {
  enqueue(problem, Stream::dry(std::move(allocate)));
}

template <class AnyProblem>
PlanSummary describe(const AnyProblem& problem) {
  if constexpr (std::is_same_v<AnyProblem, Convolution>) {
    const std::vector<Convolution> parts = without_outer_axes(problem);
    if (const char* name = parts.empty() ? nullptr : choose(parts[0]).name)
      return {.kernel = name, .tuned = true};
  }
  if constexpr (IsNorm<AnyProblem>) {
    if (plan_norm(problem)) return {.kernel = "tuned norm", .tuned = true};
  }
  if constexpr (OnlyTuned<AnyProblem>) {
    const auto [name, launch] = choose(problem);
    return {.kernel = launch ? name : "none", .tuned = bool(launch)};
  } else if constexpr (std::is_same_v<AnyProblem, DequantizingMatmul>) {
    if (reads_weights_in_place(problem)) return {.kernel = "weights in place"};
    Stream dry = Stream::dry([](Index) { return placeholder_address(); });
    return {.kernel = "dequantized weights, " + gpu::kernel_name(dequantize(problem, dry))};
  } else if constexpr (std::is_base_of_v<Contraction, AnyProblem>) {
    return {.kernel = gpu::kernel_name(problem, tensor_core_tiles())};
  } else {
    return {.kernel = gpu::kernel_name(problem)};
  }
}

#define XDNN_INSTANTIATE(AnyProblem)                            \
  template void run(const AnyProblem&, CUstream_st*, Allocate); \
  template void dry_run(const AnyProblem&, Allocate);           \
  template PlanSummary describe(const AnyProblem&);
XDNN_INSTANTIATE(Convolution)
XDNN_INSTANTIATE(NormalizedConvolution)
XDNN_INSTANTIATE(Matmul)
XDNN_INSTANTIATE(DequantizingMatmul)
XDNN_INSTANTIATE(Norm)
XDNN_INSTANTIATE(ChannelNorm)
XDNN_INSTANTIATE(NormStatistics)
XDNN_INSTANTIATE(Softmax)
XDNN_INSTANTIATE(Attention)
#undef XDNN_INSTANTIATE

}  // namespace xdnn::cuda
