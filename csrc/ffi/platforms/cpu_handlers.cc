#include "ffi/platforms/cpu_handlers.h"

#include "cpu/operations.h"
#include "ffi/decode/attention.h"
#include "ffi/decode/channel_norm.h"
#include "ffi/decode/column_sums.h"
#include "ffi/decode/concatenation.h"
#include "ffi/decode/convolution.h"
#include "ffi/decode/convolution_chain.h"
#include "ffi/decode/cpu_contraction.h"
#include "ffi/decode/elementwise.h"
#include "ffi/decode/matmul.h"
#include "ffi/decode/max_pool.h"
#include "ffi/decode/norm.h"
#include "ffi/decode/quantized_matmul.h"
#include "ffi/decode/softmax.h"

namespace xdnn {
namespace {

struct Cpu {
  using Operations =
      OperationList<AttentionForward, AttentionBackward, CpuContraction<ConvolutionForward>,
                    CpuContraction<ConvolutionBackwardData>,
                    CpuContraction<ConvolutionBackwardWeights>, ElementwiseSteps,
                    CpuContraction<MatrixProduct>, SumsOfColumns, LayerNorm, LayerNormBackward,
                    RmsNorm, RmsNormBackward, BatchNorm, BatchNormBackward, GroupNorm,
                    GroupNormBackward, SoftmaxForward, SoftmaxBackward, Concatenate, MaxPooling,
                    DequantizingProduct, QuantizingProduct, ChainOfConvolutions>;
  static constexpr bool kCapturable = false;

  static auto bind(auto binding) { return std::move(binding).template Ctx<ffi::ThreadPool>(); }

  static void run(const auto& problem, ffi::ThreadPool& pool) {
    cpu::run(problem, {larger(pool.num_threads(), 1),
                       [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }});
  }

  static PlanSummary plan(const auto& problem) {
    PlanSummary summary = {.kernel = cpu::kernel_name(problem), .tuned = true};
    if constexpr (requires { cpu::best_packing(problem); })
      summary.packing = cpu::best_packing(problem);
    return summary;
  }
};

}  // namespace

Handlers cpu_handlers() { return EntryPoints<Cpu>::handlers("jax_xpu_dnn_"); }

Planners cpu_planners() { return EntryPoints<Cpu>::planners(); }

}  // namespace xdnn
