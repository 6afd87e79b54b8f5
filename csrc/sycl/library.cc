#include "sycl/library.h"

#include "gpu/operations.h"
#include "sycl/host_queue.h"
#include "sycl/microkernels/microkernels.h"
#include "sycl/onednn/onednn.h"

namespace xdnn::sycl_backend {
namespace {

void enqueue(Backend backend, const AnyProblem& problem, void* queue, const Allocate& allocate) {
  gpu::Stream stream(static_cast<sycl::queue*>(queue), allocate);
  if (backend == Backend::kOneDnn && onednn::run(problem, stream)) return;
  const auto tiles = gpu::device_tiles(stream.native()->get_device());
  std::visit([&](const auto& held) { gpu::run(held, stream, tiles); }, problem);
}

void run_from_host(Backend backend, const AnyProblem& problem) {
  AnyProblem staged = problem;
  HostQueue::get().run(std::visit([](Contraction& held) { return std::ref(held); }, staged),
                       [&](sycl::queue& queue, const Allocate& allocate) {
                         enqueue(backend, staged, &queue, allocate);
                       });
}

PlanSummary describe(Backend backend, const AnyProblem& problem) {
  sycl::queue& queue = HostQueue::get().queue();
  const auto tiles = gpu::device_tiles(queue.get_device());
  const std::string ours =
      std::visit([&](const auto& held) { return gpu::kernel_name(held, tiles); }, problem);
  if (backend == Backend::kSycl) return {.kernel = ours};
  const auto theirs = onednn::kernel_name(problem, queue);
  if (const auto* name = std::get_if<std::string>(&theirs)) return {.kernel = *name, .tuned = true};
  return {.kernel = ours + " (ours: oneDNN has " + std::get<onednn::Obstacle>(theirs) + ")"};
}

}  // namespace
}  // namespace xdnn::sycl_backend

using namespace xdnn::sycl_backend;

const Library xdnn_sycl_library = {
    .enqueue = enqueue,
    .run_from_host = run_from_host,
    .describe = describe,
    .devices = [] { return HostQueue::get().devices(); },
    .onednn_version = onednn::version,
    .force_staging = [](bool forced) { return HostQueue::get().force_staging(forced); },
    .allow_narrow_types = onednn::allow_narrow_types,
#ifdef XDNN_STAND_INS
    .use_xmx_stand_in = xdnn::gpu::use_xmx_stand_in,
#else
    .use_xmx_stand_in = nullptr,
#endif
};
