// jax_xpu_dnn._cuda: the handlers for NVIDIA GPUs.
//
// The plain targets borrow their workspace from XLA's allocator until they return, so a command
// buffer must not record them: by the time of a replay, that memory belongs to something else. The
// "workspace" targets take it as one more result, whose size `plan` gives, and can be recorded.
#include <new>
#include <stdexcept>
#include <utility>

#include "cuda/loading.h"
#include "cuda/operations.h"
#include "ffi/decode/attention.h"
#include "ffi/decode/channel_norm.h"
#include "ffi/decode/convolution.h"
#include "ffi/decode/matmul.h"
#include "ffi/decode/norm.h"
#include "ffi/decode/normalized_input.h"
#include "ffi/decode/quantized_matmul.h"
#include "ffi/decode/softmax.h"
#include "ffi/module.h"

namespace xdnn {
namespace {

constexpr Index kAlignment = 256;

struct Cuda {
  using Operations =
      OperationList<ConvolutionForward, ConvolutionBackwardData, ConvolutionBackwardWeights,
                    MatrixProduct, DequantizingProduct, LayerNorm, LayerNormBackward, RmsNorm,
                    RmsNormBackward, BatchNorm, BatchNormBackward, GroupNorm, GroupNormBackward,
                    SoftmaxForward, SoftmaxBackward, AttentionForward, AttentionBackward,
                    BatchNormStatistics, NormalizedForward, NormalizedBackwardWeights>;

  static PlanSummary plan(const auto& problem) {
    PlanSummary summary = cuda::describe(problem);
    cuda::dry_run(problem, [&](Index bytes) {
      summary.workspace += round_up(bytes, kAlignment);
      return placeholder_address();
    });
    return summary;
  }
};

struct WithAllocator : Cuda {
  static constexpr bool kCapturable = false;

  static auto bind(auto binding) {
    return std::move(binding)
        .template Ctx<ffi::PlatformStream<CUstream_st*>>()
        .template Ctx<ffi::ScratchAllocator>();
  }

  // XLA frees this memory when the handler returns, before the kernels have run. That is safe,
  // because only later work on the same stream can get it.
  static void run(const auto& problem, CUstream_st* stream, ffi::ScratchAllocator& scratch) {
    cuda::run(problem, stream, [&](Index bytes) {
      const auto block = scratch.Allocate(bytes, 16);
      if (!block) throw std::bad_alloc();
      return static_cast<Byte*>(*block);
    });
  }
};

struct WithWorkspace : Cuda {
  static constexpr bool kCapturable = true;

  static auto bind(auto binding) {
    return std::move(binding).template Ctx<ffi::PlatformStream<CUstream_st*>>();
  }

  static void run(const auto& problem, const Array& workspace, CUstream_st* stream) {
    Index used = 0;
    cuda::run(problem, stream, [&](Index bytes) {
      if (used + bytes > workspace.bytes())
        throw std::invalid_argument("the workspace is too small");
      return workspace.data + std::exchange(used, used + round_up(bytes, kAlignment));
    });
  }
};

// XLA calls this for each of a program's custom calls before it starts any of the program's
// kernels.
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  static const auto* const bound = ffi::Ffi::BindInitialize()
                                       .RemainingArgs()
                                       .RemainingRets()
                                       .To([](ffi::RemainingArgs, ffi::RemainingRets) {
                                         try {
                                           cuda::load_kernels();
                                           return ffi::Error::Success();
                                         } catch (...) {
                                           return current_error();
                                         }
                                       })
                                       .release();
  return bound->Call(frame);
}

// For each target, its handlers by stage.
nb::dict registrations() {
  Handlers handlers = EntryPoints<WithAllocator>::handlers("jax_xpu_dnn_");
  handlers.merge(EntryPoints<WithWorkspace>::handlers("jax_xpu_dnn_workspace_"));
  nb::dict targets;
  for (const auto& [name, execute] : handlers)
    targets[name.c_str()] = capsules({{"initialize", initialize}, {"execute", execute}});
  return targets;
}

nb::dict inventory() {
  const auto [kernels, devices] = cuda::inventory();
  nb::dict named;
  named["kernels"] = kernels;
  named["devices"] = devices;
  return named;
}

}  // namespace
}  // namespace xdnn

NB_MODULE(_cuda, module) {
  xdnn::define_handlers(module, xdnn::registrations);
  module.def("device_error", xdnn::cuda::device_error);
  module.def("inventory", xdnn::inventory);
  xdnn::define_plan(module, xdnn::EntryPoints<xdnn::WithWorkspace>::planners());
}
