#include "ffi/platforms/cpu_handlers.h"

#include "cpu/operations.h"
#include "ffi/decode/convolution.h"
#include "ffi/decode/elementwise.h"
#include "ffi/decode/matmul.h"
#include "ffi/decode/norm.h"

namespace xdnn {
namespace {

struct Cpu {
  using Operations = OperationList<ConvolutionForward, ConvolutionBackwardData,
                                   ConvolutionBackwardWeights, ElementwiseSteps, MatrixProduct,
                                   LayerNorm, LayerNormBackward, RmsNorm, RmsNormBackward>;
  static constexpr bool kCapturable = false;

  static auto bind(auto binding) { return std::move(binding).template Ctx<ffi::ThreadPool>(); }

  static void run(const auto& problem, ffi::ThreadPool& pool) {
    cpu::run(problem, {larger(pool.num_threads(), 1),
                       [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }});
  }

  static PlanSummary plan(const auto& problem) {
    return {.kernel = cpu::kernel_name(problem), .tuned = true};
  }
};

}  // namespace

Handlers cpu_handlers() { return EntryPoints<Cpu>::handlers("jax_xpu_dnn_"); }

Planners cpu_planners() { return EntryPoints<Cpu>::planners(); }

}  // namespace xdnn
