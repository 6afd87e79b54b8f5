#include "ffi/platforms/sycl_handlers.h"

#include <dlfcn.h>

#include <new>
#include <stdexcept>

#include "ffi/decode/convolution.h"
#include "ffi/decode/matmul.h"

namespace xdnn {
namespace {

using xpu::Backend;

template <Backend kBackend>
struct Sycl {
  using Operations = OperationList<ConvolutionForward, ConvolutionBackwardData,
                                   ConvolutionBackwardWeights, MatrixProduct>;
  static constexpr bool kCapturable = false;

  static PlanSummary plan(const xpu::AnyProblem& problem) {
    return sycl_library().describe(kBackend, problem);
  }
};

template <Backend kBackend>
struct FromHost : Sycl<kBackend> {
  // A binding cannot be returned as it is, so it gets a context that goes unused.
  static auto bind(auto binding) { return std::move(binding).template Ctx<ffi::ThreadPool>(); }

  static void run(const xpu::AnyProblem& problem, ffi::ThreadPool&) {
    sycl_library().run_from_host(kBackend, problem);
  }
};

template <Backend kBackend>
struct OnXlaQueue : Sycl<kBackend> {
  static auto bind(auto binding) {
    return std::move(binding)
        .template Ctx<ffi::PlatformStream<void*>>()
        .template Ctx<ffi::ScratchAllocator>();
  }

  // XLA takes scratch memory back when the handler returns, but lends it only to later work on the
  // same queue. It refuses a large alignment.
  static void run(const xpu::AnyProblem& problem, void* queue, ffi::ScratchAllocator& scratch) {
    sycl_library().enqueue(kBackend, problem, queue, [&](Index bytes) {
      const auto block = scratch.Allocate(bytes + xpu::kScratchAlignment);
      if (!block) throw std::bad_alloc();
      return static_cast<Byte*>(*block) +
             -reinterpret_cast<std::uintptr_t>(*block) % xpu::kScratchAlignment;
    });
  }
};

template <template <Backend> class Platform>
Handlers both_backends() {
  Handlers handlers = EntryPoints<Platform<Backend::kSycl>>::handlers("jax_xpu_dnn_sycl_");
  handlers.merge(EntryPoints<Platform<Backend::kOneDnn>>::handlers("jax_xpu_dnn_onednn_"));
  return handlers;
}

}  // namespace

const xpu::Library& sycl_library() {
  static const void* const library = [] {
    void* handle = dlopen("libjax_xpu_dnn_sycl.so", RTLD_NOW);
    const void* symbol = handle ? dlsym(handle, "xdnn_sycl_library") : nullptr;
    if (symbol) return symbol;
    throw std::runtime_error("the SYCL runtime did not load (" + std::string(dlerror()) +
                             "); this package's extra \"sycl\" installs it");
  }();
  return *static_cast<const xpu::Library*>(library);
}

std::map<std::string, Handlers> sycl_handlers() {
  Handlers oneapi = both_backends<OnXlaQueue>();
  oneapi.merge(EntryPoints<OnXlaQueue<Backend::kSycl>>::handlers("jax_xpu_dnn_"));
  return {{"cpu", both_backends<FromHost>()}, {"ONEAPI", oneapi}};
}

Planners sycl_planners() { return EntryPoints<FromHost<Backend::kSycl>>::planners(); }
Planners onednn_planners() { return EntryPoints<FromHost<Backend::kOneDnn>>::planners(); }

}  // namespace xdnn
