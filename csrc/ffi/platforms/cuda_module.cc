// jax_xpu_dnn._cuda: the handlers for NVIDIA GPUs.
//
// The usual targets borrow scratch memory from XLA until they return, so a command buffer must not
// record them: its replays would write to memory that has other owners by then. The "workspace"
// targets take it as one more result, whose size Python asks for here, and can be recorded.
#include <nanobind/stl/string_view.h>

#include <new>
#include <stdexcept>
#include <utility>

#include "cuda/operations.h"
#include "ffi/module.h"
#include "ffi/operations.h"

namespace xdnn {
namespace {

using CudaOperations = OperationList<ConvolutionForward, ConvolutionBackwardData,
                                     ConvolutionBackwardWeights, MatrixProduct>;

constexpr Index kAlignment = 256;

struct WithAllocator {
  using Operations = CudaOperations;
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

struct WithWorkspace {
  using Operations = CudaOperations;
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

// A dry run only adds up the workspace, so its buffers get a dummy address: aligned, and not null.
Byte* placeholder() { return reinterpret_cast<Byte*>(kAlignment); }

Call dry_run_call(const Types& operands, const Types& results, std::string_view steps,
                  const List& index_strides, bool zero_points, bool highest_precision) {
  Call call = {arrays(operands), arrays(results), steps,
               index_strides,    zero_points,     highest_precision};
  for (auto* list : {&call.operands, &call.results}) {
    for (Array& array : *list) array.data = placeholder();
  }
  return call;
}

Index workspace_bytes(const auto& problem) {
  Index total = 0;
  if (problem.result.elements() == 0) return total;
  cuda::dry_run(problem, [&](Index bytes) {
    total += round_up(bytes, kAlignment);
    return placeholder();
  });
  return total;
}

// After the types come the attributes, in the order of `attributes` in backends/ffi.py.
Index convolution_workspace(int pass, const Types& operands, const Types& results,
                            std::string_view steps, const List& index_strides, bool zero_points,
                            bool highest_precision, const List& stride, const List& dilation,
                            const List& padding, Index groups, bool fast_math) {
  Convolution problem = decode_convolution(
      Pass(pass),
      dry_run_call(operands, results, steps, index_strides, zero_points, highest_precision), stride,
      dilation, padding, groups);
  problem.fast_math = fast_math;
  return workspace_bytes(problem);
}

Index matmul_workspace(const Types& operands, const Types& results, std::string_view steps,
                       const List& index_strides, bool zero_points, bool highest_precision,
                       const List& lhs, const List& rhs, const List& result) {
  return workspace_bytes(decode_matmul(
      dry_run_call(operands, results, steps, index_strides, zero_points, highest_precision), lhs,
      rhs, result));
}

nb::dict registrations() {
  Handlers handlers = HandlersOf<WithAllocator>::named("jax_xpu_dnn_");
  handlers.merge(HandlersOf<WithWorkspace>::named("jax_xpu_dnn_workspace_"));
  return capsules(handlers);
}

}  // namespace
}  // namespace xdnn

NB_MODULE(_cuda, module) {
  xdnn::define_handlers(module, xdnn::registrations);
  module.def("device_error", xdnn::cuda::device_error);
  module.def("convolution_workspace", xdnn::convolution_workspace);
  module.def("matmul_workspace", xdnn::matmul_workspace);
  xdnn::define_kernel_names(module,
                            [](const auto& problem) { return xdnn::cuda::kernel_name(problem); });
}
