#include "ffi/platforms/cpu_handlers.h"

#include "cpu/operations.h"
#include "ffi/operations.h"

namespace xdnn {
namespace {

struct Cpu {
  using Operations = OperationList<ConvolutionForward, ConvolutionBackwardData,
                                   ConvolutionBackwardWeights, MatrixProduct>;
  static constexpr bool kCapturable = false;

  static auto bind(auto binding) { return std::move(binding).template Ctx<ffi::ThreadPool>(); }

  static cpu::Threads threads(ffi::ThreadPool& pool) {
    return {larger(pool.num_threads(), 1),
            [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  }

  static void run(const Convolution& problem, ffi::ThreadPool& pool) {
    (problem.pass == Pass::kWeights ? cpu::weight_gradient : cpu::convolve)(problem, threads(pool));
  }

  static void run(const Matmul& problem, ffi::ThreadPool& pool) {
    cpu::matmul(problem, threads(pool));
  }
};

}  // namespace

Handlers cpu_handlers() { return HandlersOf<Cpu>::named("jax_xpu_dnn_"); }

}  // namespace xdnn
